//! JAAS: the value of `sasl.jaas.config`, which is `LoginModule required name="value" ...;`, and
//! files of such modules.

use std::{collections::BTreeMap, iter::Peekable, path::Path, str::Chars};

use super::{Settings, invalid, keys, read_file, redacted};
use crate::error::Result;

const FLAGS: [&str; 4] = ["required", "requisite", "sufficient", "optional"];

/// The options of a login module (KIP-85).
pub(crate) type JaasOptions = BTreeMap<String, String>;

/// The JAAS file of `KAFKA_OPTS`, attached to a `Config`. It may be there for another program, so a
/// login with a token, which needs no such file, does not read it.
pub(super) struct JavasJaasFile(pub(super) String);

#[derive(PartialEq)]
enum JaasToken {
    Text(String),
    Equals,
    End,
    Open,
    Close,
}

/// The options of the client's login module, from its line or its file. Without one they are empty.
pub(crate) fn client_options(settings: &Settings) -> Result<JaasOptions> {
    if let Some(text) = settings.get(keys::SASL_JAAS_CONFIG) {
        return options(&text);
    }
    let mut path = settings.get(keys::JAAS_FILE);
    if path.is_none() && settings.get(keys::SASL_MECHANISM) != "oauthbearer" {
        path = settings.attached().map(|JavasJaasFile(path)| path.clone());
    }
    let Some(path) = path else {
        return Ok(JaasOptions::new());
    };
    if settings.get(keys::SASL_USERNAME).is_some() {
        return Ok(JaasOptions::new());
    }
    let origin = format!("{} ({})", keys::JAAS_FILE.name(), redacted(&path));
    let bytes = read_file(Path::new(&path))
        .map_err(|cause| invalid(format_args!("cannot read {origin}: {cause}")))?;
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    options_in_file(&text, settings.get(keys::SASL_MECHANISM)).map_err(|why| {
        invalid(format_args!("{origin} is malformed: {why}")).advice(
            r#"It should read like: KafkaClient { PlainLoginModule required username="..." password="..."; };"#,
        )
    })
}

/// The options of the one login module. Errors quote nothing, since any part may be a secret.
pub(crate) fn options(text: &str) -> Result<JaasOptions> {
    let only_module = |tokens: Vec<JaasToken>| match module(&tokens)? {
        (_, options, []) => Ok(options),
        _ => Err("more follows the semicolon"),
    };
    tokens(text, "").and_then(only_module).map_err(|why| {
        invalid(format_args!("sasl.jaas.config is malformed: {why}")).advice(
            r#"It should read like: PlainLoginModule required username="..." password="...";"#,
        )
    })
}

/// Of several modules in the section `KafkaClient`, the one for `mechanism`, or else the first.
fn options_in_file(text: &str, mechanism: &str) -> Result<JaasOptions, &'static str> {
    let tokens = tokens(text, "{}")?;
    let heading = [JaasToken::Text("KafkaClient".into()), JaasToken::Open];
    let start = tokens.windows(2).position(|pair| pair == heading);
    let section = &tokens[start.ok_or("it has no section KafkaClient")? + heading.len()..];
    let end = section.iter().position(|token| *token == JaasToken::Close);
    let mut rest = &section[..end.ok_or("the section KafkaClient is not closed")?];
    let wanted = match mechanism {
        "plain" => "PlainLoginModule",
        "oauthbearer" => "OAuthBearerLoginModule",
        "gssapi" => "Krb5LoginModule",
        "aws_msk_iam" => "IAMLoginModule",
        _ => "ScramLoginModule",
    };
    let mut first = None;
    while !rest.is_empty() {
        let (class, options, after) = module(rest)?;
        if class.ends_with(wanted) {
            return Ok(options);
        }
        first.get_or_insert(options);
        rest = after;
    }
    first.ok_or("the section KafkaClient is empty")
}

/// A module's class, its options, and the tokens after its semicolon.
fn module(tokens: &[JaasToken]) -> Result<(&str, JaasOptions, &[JaasToken]), &'static str> {
    let (class, mut rest) = match tokens {
        [JaasToken::Text(class), JaasToken::Text(flag), rest @ ..]
            if FLAGS.contains(&&*flag.to_lowercase()) =>
        {
            (class, rest)
        }
        _ => return Err("it does not start with a login module and the word required"),
    };
    let mut options = BTreeMap::new();
    loop {
        match rest {
            [] => return Ok((class, options, rest)),
            [JaasToken::End, after @ ..] => return Ok((class, options, after)),
            [
                JaasToken::Text(name),
                JaasToken::Equals,
                JaasToken::Text(value),
                after @ ..,
            ] => {
                options.insert(name.clone(), value.clone());
                rest = after;
            }
            _ => return Err("an option is not name=\"value\""),
        }
    }
}

/// `braces` are the characters that enclose a section. In a line they are ordinary ones.
fn tokens(text: &str, braces: &str) -> Result<Vec<JaasToken>, &'static str> {
    let mut tokens = Vec::new();
    let mut chars = text.chars().peekable();
    while let Some(first) = chars.next() {
        match first {
            '=' => tokens.push(JaasToken::Equals),
            ';' => tokens.push(JaasToken::End),
            '{' if braces.contains(first) => tokens.push(JaasToken::Open),
            '}' if braces.contains(first) => tokens.push(JaasToken::Close),
            '"' | '\'' => tokens.push(JaasToken::Text(
                quoted(&mut chars, first).ok_or("a quote is not closed")?,
            )),
            '“' | '”' | '‘' | '’' => return Err("it has curly quotes"),
            '/' if chars.next_if_eq(&'/').is_some() => {
                while chars.next_if(|&c| c != '\n').is_some() {}
            }
            '/' if chars.next_if_eq(&'*').is_some() => {
                while chars
                    .next()
                    .is_some_and(|c| c != '*' || chars.next_if_eq(&'/').is_none())
                {}
            }
            _ if first.is_whitespace() => {}
            _ => {
                let rest = std::iter::from_fn(|| {
                    chars.next_if(|&c| {
                        !c.is_whitespace() && !"=;\"'".contains(c) && !braces.contains(c)
                    })
                });
                tokens.push(JaasToken::Text(
                    std::iter::once(first).chain(rest).collect(),
                ));
            }
        }
    }
    Ok(tokens)
}

fn quoted(chars: &mut Peekable<Chars<'_>>, quote: char) -> Option<String> {
    let mut text = String::new();
    loop {
        text.push(match chars.next()? {
            c if c == quote => return Some(text),
            '\\' => match chars.next()? {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                other => other,
            },
            c => c,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_keep_every_character_under_either_quote() {
        let text = r#"a.Module REQUIRED /* why */ username='$Connection"String' password = "k=v;//${x}\"\\" n=1; // end"#;
        let options = Vec::from_iter(options(text).unwrap());
        let expected = [
            ("n", "1"),
            ("password", r#"k=v;//${x}"\"#),
            ("username", r#"$Connection"String"#),
        ];
        assert_eq!(
            options,
            expected.map(|(name, value)| (name.to_owned(), value.to_owned()))
        );
    }

    #[test]
    fn a_file_gives_the_clients_module_for_the_mechanism() {
        let file = "// Ours\r\nKafkaServer { a.PlainLoginModule required username=\"broker\"; };\r\n\
            KafkaClient{\r\n a.PlainLoginModule required username=\"plain\";\r\n\
            a.ScramLoginModule required\r\n username=\"scram\"\r\n password=\"{}\";};";
        for (mechanism, user) in [
            ("scram-sha-512", "scram"),
            ("plain", "plain"),
            ("gssapi", "plain"),
        ] {
            assert_eq!(options_in_file(file, mechanism).unwrap()["username"], user);
        }
        for (file, why) in [
            ("Client { M required; };", "no section"),
            ("KafkaClient { M required;", "not closed"),
            ("KafkaClient { };", "empty"),
        ] {
            assert!(options_in_file(file, "plain").unwrap_err().contains(why));
        }
    }

    #[test]
    fn a_malformed_line_is_explained_without_quoting_it() {
        for (text, why) in [
            (
                "password=\"hunter2\";",
                "does not start with a login module",
            ),
            ("M required password=\"hunter2;", "not closed"),
            ("M required password=“hunter2”;", "curly quotes"),
            ("M required password \"hunter2\";", "is not name="),
            (
                "M required password=\"hunter2\"; N required;",
                "follows the semicolon",
            ),
        ] {
            let message = options(text).unwrap_err().to_string();
            assert!(
                message.contains(why) && !message.contains("hunter2"),
                "{message}"
            );
        }
    }
}

//! The value of `sasl.jaas.config`: `LoginModule required name="value" ...;`.

use std::{collections::BTreeMap, iter::Peekable, str::Chars};

use super::invalid;
use crate::error::Result;

const FLAGS: [&str; 4] = ["required", "requisite", "sufficient", "optional"];

enum JaasToken {
    Text(String),
    Equals,
    End,
}

/// The options of the one login module. Errors quote nothing, since any part may be a secret.
pub(crate) fn options(text: &str) -> Result<BTreeMap<String, String>> {
    tokens(text)
        .and_then(|tokens| parse(&tokens))
        .map_err(|why| {
            invalid(format_args!("sasl.jaas.config is malformed: {why}")).advice(
                r#"It should read like: PlainLoginModule required username="..." password="...";"#,
            )
        })
}

fn parse(tokens: &[JaasToken]) -> Result<BTreeMap<String, String>, &'static str> {
    let mut rest = match tokens {
        [JaasToken::Text(_module), JaasToken::Text(flag), rest @ ..]
            if FLAGS.contains(&&*flag.to_lowercase()) =>
        {
            rest
        }
        _ => return Err("it does not start with a login module and the word required"),
    };
    let mut options = BTreeMap::new();
    loop {
        match rest {
            [] | [JaasToken::End] => return Ok(options),
            [
                JaasToken::Text(name),
                JaasToken::Equals,
                JaasToken::Text(value),
                after @ ..,
            ] => {
                options.insert(name.clone(), value.clone());
                rest = after;
            }
            [JaasToken::End, ..] => return Err("more follows the semicolon"),
            _ => return Err("an option is not name=\"value\""),
        }
    }
}

fn tokens(text: &str) -> Result<Vec<JaasToken>, &'static str> {
    let mut tokens = Vec::new();
    let mut chars = text.chars().peekable();
    while let Some(first) = chars.next() {
        match first {
            '=' => tokens.push(JaasToken::Equals),
            ';' => tokens.push(JaasToken::End),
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
                    chars.next_if(|&c| !c.is_whitespace() && !"=;\"'".contains(c))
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

//! Keys that no client knows: misspellings, stray lines, and the keys of Kafka's other programs.

use super::{
    Config, foreign, invalid, keys,
    redact::{redacted, redacted_name},
};
use crate::error::Result;

/// Bounds the work of comparing names.
const LONGEST_KEY: usize = 100;

/// Options of the login modules, which stand alone where a JAAS line has lost its backslash.
const JAAS_OPTIONS: &str = "username password clientid clientsecret scope tokenauth principal keytab usekeytab \
    storekey useticketcache ticketcache servicename awsprofilename awsrolearn awsrolesessionname awsstsregion";

pub(super) const PART_OF_JAAS: &str = "this looks like a part of sasl.jaas.config. Keep that on one line, or end the line before with a backslash";

/// A key that code sets is meant for this client, so there any unknown one is a mistake.
pub(super) fn check_keys(config: &Config) -> Result<()> {
    for name in config.values.keys() {
        if !foreign::is_known(name) && !config.of_other_programs.contains(name) {
            return Err(invalid(describe(name)));
        }
    }
    Ok(())
}

/// Lets a line of a file pass if it can be a setting of another program, such as Connect.
pub(super) fn check_line(written: &str, value: &str) -> Result<()> {
    let name = written.to_ascii_lowercase();
    if misspelling_of(&name).is_some() || continues_jaas(&name) || !looks_like_a_key(written, value)
    {
        return Err(invalid(describe(&name)));
    }
    Ok(())
}

/// A stray line of a password or of PEM does not, and must not be quoted in a warning.
fn looks_like_a_key(name: &str, value: &str) -> bool {
    if name.eq_ignore_ascii_case("KafkaClient") {
        return false;
    }
    if !name.starts_with(|c: char| c.is_ascii_alphabetic()) || redacted(name) != name {
        return false;
    }
    // MirrorMaker has keys such as `A->B.enabled`, and Spring has `properties[linger.ms]`.
    if name.contains('.') {
        return name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "._->[]".contains(c));
    }
    name.chars()
        .all(|c| c.is_ascii_alphabetic() || "_-".contains(c))
        && !value.trim_matches('=').is_empty()
}

fn continues_jaas(name: &str) -> bool {
    name.ends_with("loginmodule")
        || name.starts_with("extension_")
        || JAAS_OPTIONS.split_whitespace().any(|option| option == name)
}

/// The names that this client reads.
fn our_names() -> impl Iterator<Item = &'static str> {
    keys::all().flat_map(|key| {
        let definition = key.definition();
        definition.aliases.iter().copied().chain([definition.name])
    })
}

fn dotted(name: &str) -> String {
    name.replace(['_', '-'], ".")
}

/// The key that `name` misses by a letter or two, by its unit, or by the order of its words.
pub(super) fn misspelling_of(name: &str) -> Option<&'static str> {
    if name.len() > LONGEST_KEY {
        return None;
    }
    let name = dotted(name);
    let sorted_words = |name: &str| {
        let mut words: Vec<_> = name.split('.').map(String::from).collect();
        words.sort();
        words
    };
    let words = sorted_words(&name);
    our_names()
        .filter(|known| known.len().abs_diff(name.len()) <= ".ms".len())
        .map(|known| (strsim::damerau_levenshtein(&name, known), known))
        .filter(|&(edits, known)| {
            edits <= (known.len() / 4).min(2)
                || known.strip_suffix(".ms") == Some(&name)
                || sorted_words(known) == words
        })
        .min()
        .map(|(_, known)| known)
}

/// Whether `name` is so close to `known` that nobody would have chosen it for something else.
pub(super) fn is_slip_of_a_letter(name: &str, known: &str) -> bool {
    let edits = strsim::damerau_levenshtein(name, known);
    edits <= 2 && edits * 7 <= known.len()
}

/// The likeliest key to suggest for `name`, if any is like it.
pub(super) fn nearest(name: &str) -> Option<&'static str> {
    const LEAST_LIKENESS: f64 = 0.6;
    if name.len() > LONGEST_KEY {
        return None;
    }
    let name = dotted(name);
    let is_shortened = |known: &&str| {
        let mut pairs = known.split('.').zip(name.split('.'));
        known.split('.').count() == name.split('.').count()
            && pairs.all(|(word, start)| start.len() >= 3 && word.starts_with(start))
    };
    let most_alike = || {
        our_names()
            .map(|known| (strsim::normalized_damerau_levenshtein(&name, known), known))
            .filter(|(likeness, _)| *likeness >= LEAST_LIKENESS)
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .map(|(_, known)| known)
    };
    misspelling_of(&name)
        .or_else(|| our_names().find(is_shortened))
        .or_else(most_alike)
}

/// Why `name` is refused. A stray line of a password or a key also arrives here, so only what looks
/// like a key is quoted.
pub(super) fn describe(name: &str) -> String {
    let plain = name.len() < LONGEST_KEY
        && name
            .chars()
            .all(|c| c.is_ascii_alphabetic() || "._-".contains(c));
    match nearest(name) {
        _ if continues_jaas(name) => PART_OF_JAAS.into(),
        _ if name.starts_with("kafkaclient") => format!(
            "this looks like a JAAS file. Name such a file in the setting {}",
            keys::JAAS_FILE.name()
        ),
        Some(known) => format!(
            "there is no setting {:?}. Did you mean {known}?",
            redacted_name(name)
        ),
        None if plain && name.contains('.') => format!("there is no setting {name:?}"),
        None => "this is no known setting. A value goes on to the next line only after a backslash"
            .into(),
    }
}

//! Keeps the tables of docs/configuration.md equal to the table of settings.

use super::{foreign, keys, keys::AnyConfigKey, warnings};

const MARK: &str =
    "<!-- The rest is generated: UPDATE_DOCS=1 cargo test --lib configuration_page -->\n";

#[test]
fn the_configuration_page_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/configuration.md");
    let page = std::fs::read_to_string(path).unwrap().replace("\r\n", "\n");
    let (prose, _) = page.split_once(MARK).expect("the page has lost its mark");
    let current = format!("{prose}{MARK}{}", tables().join("\n"));
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, current).unwrap();
    } else {
        assert!(page == current, "docs/configuration.md is stale. {MARK}");
    }
}

fn tables() -> Vec<String> {
    let mut lines = Vec::new();
    for (title, group) in [
        ("Every client", keys::common::ALL),
        ("Producer", keys::producer::ALL),
        ("Consumer", keys::consumer::ALL),
        ("Share consumer", keys::share::ALL),
        ("Security", keys::security::ALL),
        ("OAuth", keys::oauth::ALL),
    ] {
        lines.push(format!(
            "\n## {title}\n\n| Key | Default | Meaning | Allowed |\n|---|---|---|---|"
        ));
        lines.extend(group.iter().copied().map(row));
    }
    lines.push(
        "\n## Where the defaults are not Java's\n\n| Key | Default | Why |\n|---|---|---|".into(),
    );
    let different = keys::all()
        .map(AnyConfigKey::definition)
        .filter(|key| !key.difference.is_empty());
    lines.extend(different.map(|key| {
        format!(
            "| `{}` | {} | {} |",
            key.name,
            code(key.default),
            key.difference
        )
    }));
    lines.push(
        "\n## Keys that are refused when in use\n\n| Key | Values that pass | Why, or what to do |\n|---|---|---|"
            .into(),
    );
    lines.extend(foreign::UNSUPPORTED.iter().map(|key| {
        format!(
            "| `{}` | {} | {} |",
            key.name,
            list(key.harmless),
            key.instead
        )
    }));
    lines.push(
        "\n## Keys that get a warning of their own\n\n| Key | Values that pass | What happens instead |\n|---|---|---|"
            .into(),
    );
    lines.extend(warnings::NOT_HONOURED.iter().map(|key| {
        format!(
            "| `{}` | {} | {} |",
            key.name,
            list(key.harmless),
            key.instead
        )
    }));
    lines.push("\n## Keys that are ignored\n".into());
    lines.extend(
        foreign::IGNORED
            .iter()
            .map(|(whose, names)| format!("**{whose}:** {}\n", list(names))),
    );
    lines
}

fn row(key: &dyn AnyConfigKey) -> String {
    let definition = key.definition();
    let aliases: String = definition
        .aliases
        .iter()
        .map(|alias| format!("<br>or `{alias}`"))
        .collect();
    format!(
        "| `{}`{aliases} | {} | {} | {} |",
        definition.name,
        code(definition.default),
        definition.meaning,
        key.allowed()
    )
}

fn list(words: &str) -> String {
    let starred = |word: &str| {
        code(&if word.ends_with('.') {
            format!("{word}*")
        } else {
            word.to_owned()
        })
    };
    words
        .split_whitespace()
        .map(starred)
        .collect::<Vec<_>>()
        .join(", ")
}

fn code(text: &str) -> String {
    if text.is_empty() {
        String::new()
    } else {
        format!("`{text}`")
    }
}

//! What a client needs of `krb5.conf`: the default realm, each realm's KDCs, and each host's realm.

use std::{
    env, io,
    path::{Path, PathBuf},
};

use crate::{
    config::{HostAndPort, invalid, read_file, redacted},
    error::Result,
};

const KDC_PORT: u16 = 88;

/// Bounds the work of files that include each other.
const MOST_FILES: usize = 100;

#[cfg(windows)]
const USUAL_PATH: &str = r"C:\Windows\krb5.ini";
#[cfg(not(windows))]
const USUAL_PATH: &str = "/etc/krb5.conf";

#[derive(Default)]
pub(super) struct Krb5Conf {
    /// Each value under its section, its groups and its name, in the order of the files.
    relations: Vec<(Vec<String>, String)>,
    files_read: usize,
}

impl Krb5Conf {
    /// Only a file that the settings name must be there.
    pub(super) fn load(named: Option<&str>) -> Result<Self> {
        let paths = match named {
            Some(path) => vec![PathBuf::from(path)],
            None => {
                let list = env::var_os("KRB5_CONFIG").unwrap_or(USUAL_PATH.into());
                env::split_paths(&list)
                    .filter(|path| path.exists())
                    .collect()
            }
        };
        let mut conf = Self::default();
        for path in paths {
            conf.read(&path).map_err(|cause| {
                let path = path.to_string_lossy();
                invalid(format_args!(
                    "cannot read Kerberos's settings in {}: {cause}",
                    redacted(&path)
                ))
            })?;
        }
        Ok(conf)
    }

    fn read(&mut self, path: &Path) -> io::Result<()> {
        self.files_read += 1;
        if self.files_read > MOST_FILES {
            return Err(io::Error::other(format!(
                "it includes over {MOST_FILES} files"
            )));
        }
        self.parse(&encoding_rs::UTF_8.decode(&read_file(path)?).0)
    }

    pub(super) fn parse(&mut self, text: &str) -> io::Result<()> {
        // No relation that is read lies deeper, and a file could nest without end.
        const DEEPEST: usize = 3;
        let mut place: Vec<&str> = Vec::new();
        for line in text
            .lines()
            .map(str::trim)
            .filter(|line| !line.starts_with(['#', ';']))
        {
            if let Some(path) = line.strip_prefix("include ") {
                self.read(Path::new(path.trim()))?;
            } else if let Some(directory) = line.strip_prefix("includedir ") {
                for path in included_files(Path::new(directory.trim())) {
                    self.read(&path)?;
                }
            } else if let Some((section, _)) =
                line.strip_prefix('[').and_then(|it| it.split_once(']'))
            {
                place = vec![section.trim()];
            } else if line.starts_with('}') {
                place.truncate(place.len().saturating_sub(1).max(1));
            } else if let Some((name, value)) = line.split_once('=') {
                let (name, value) = (name.trim(), value.trim());
                if value.is_empty() || value.starts_with('{') {
                    place.push(name);
                } else if place.len() < DEEPEST {
                    let path = place.iter().chain([&name]).map(|part| part.to_string());
                    self.relations
                        .push((path.collect(), value.trim_matches('"').into()));
                }
            }
        }
        Ok(())
    }

    pub(super) fn default_of(&self, name: &str) -> Option<&str> {
        self.values(&["libdefaults", name]).next()
    }

    /// Where the file names none, the realm's own name serves. In Active Directory that resolves to
    /// the domain's controllers.
    pub(super) fn kdcs(&self, realm: &str) -> Vec<HostAndPort> {
        let address = |value: &str| {
            let value = value.split_whitespace().next().unwrap_or_default();
            let value = value.trim_start_matches("tcp/").trim_start_matches("udp/");
            let (host, port) = match value
                .rsplit_once(':')
                .map(|(host, port)| (host, port.parse()))
            {
                Some((host, Ok(port))) => (host, port),
                _ => (value, KDC_PORT),
            };
            (host.trim_matches(['[', ']']).to_owned(), port)
        };
        let path = ["realms", realm, "kdc"];
        let named = Vec::from_iter(
            self.values(&path)
                .filter(|it| !it.contains("://"))
                .map(address),
        );
        if named.is_empty() {
            return vec![(realm.to_ascii_lowercase(), KDC_PORT)];
        }
        named
    }

    /// The host's own entry wins, and then that of its longest domain.
    pub(super) fn realm_of(&self, host: &str) -> Option<&str> {
        let domains = host
            .match_indices('.')
            .flat_map(|(at, _)| [&host[at..], &host[at + 1..]]);
        let mut names = [host].into_iter().chain(domains);
        names.find_map(|name| self.values(&["domain_realm", name]).next())
    }

    fn values<'a>(&'a self, wanted: &[&str]) -> impl Iterator<Item = &'a str> {
        let is_wanted = move |path: &[String]| {
            path.len() == wanted.len()
                && path
                    .iter()
                    .zip(wanted)
                    .all(|(a, b)| a.eq_ignore_ascii_case(b))
        };
        let found = self
            .relations
            .iter()
            .filter(move |(path, _)| is_wanted(path));
        found.map(|(_, value)| &**value)
    }
}

/// By MIT's rule, which leaves out the copies that editors and package managers make. A file that
/// was copied into a container may name a directory that was not.
fn included_files(directory: &Path) -> Vec<PathBuf> {
    let counts = |name: &str| {
        let is_plain = name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
        is_plain || (name.ends_with(".conf") && !name.starts_with('.'))
    };
    let mut paths: Vec<_> = (directory.read_dir().into_iter().flatten().flatten())
        .filter(|entry| counts(&entry.file_name().to_string_lossy()))
        .map(|entry| entry.path())
        .filter(|path| path.is_file())
        .collect();
    paths.sort();
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_gives_realms_and_kdcs_through_its_includes() {
        let directory = tempfile::tempdir().unwrap();
        let write =
            |name: &str, text: &str| std::fs::write(directory.path().join(name), text).unwrap();
        write(
            "hosts.conf",
            "[domain_realm]\n.shop.example = SHOP\nk1.shop.example = CORP\n",
        );
        write("hosts.conf.bak", "[libdefaults]\ndefault_realm = OLD\n");
        let text = format!(
            "\u{feff}includedir {}\r\n# kdc = no\r\n[libdefaults]\r\n  default_realm=CORP\r\n[realms]\r\n CORP = {{\r\n\
             v4 = {{\r\n kdc = inner\r\n }}\r\n kdc = tcp/a:750\r\n kdc = [::1]\r\n kdc = b # spare\r\n }}\r\n",
            directory.path().display()
        );
        write("main.txt", &text);
        let conf = Krb5Conf::load(directory.path().join("main.txt").to_str()).unwrap();
        assert_eq!(conf.default_of("default_realm"), Some("CORP"));
        assert_eq!(
            conf.kdcs("CORP"),
            [("a".into(), 750), ("::1".into(), 88), ("b".into(), 88)]
        );
        assert_eq!(conf.kdcs("AD.EXAMPLE"), [("ad.example".into(), 88)]);
        let realms =
            ["k1.shop.example", "k2.eu.shop.example", "k3"].map(|host| conf.realm_of(host));
        assert_eq!(realms, [Some("CORP"), Some("SHOP"), None]);

        let path = directory.path().join("loop.txt");
        write("loop.txt", &format!("include {}", path.display()));
        let error = Krb5Conf::load(path.to_str()).err().unwrap();
        assert!(
            error.to_string().ends_with("includes over 100 files"),
            "{error}"
        );
    }
}

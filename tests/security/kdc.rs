//! MIT's KDC on loopback, with two realms of which the brokers' trusts the other.

use std::{fs, process::Command};

use support::{ClosedPort, Guarded, Result};
use tempfile::TempDir;

pub const REALM: &str = "SHOP.TEST";
pub const PARTNER: &str = "PARTNER.TEST";
pub const TYPES: [&str; 4] = [
    "aes256-cts-hmac-sha1-96",
    "aes128-cts-hmac-sha1-96",
    "aes256-cts-hmac-sha384-192",
    "aes128-cts-hmac-sha256-128",
];

pub struct Kdc {
    home: TempDir,
    address: String,
    process: Option<Guarded>,
    /// The KDC that `krb5.conf` names first.
    _dead: ClosedPort,
}

impl Kdc {
    pub async fn start() -> Result<Self> {
        xtask::packages::install(&[
            ("krb5kdc", "krb5-kdc"),
            ("kadmin.local", "krb5-admin-server"),
            ("kinit", "krb5-user"),
        ])?;
        let (home, dead) = (tempfile::tempdir()?, ClosedPort::reserve());
        let (address, folder) = (ClosedPort::reserve().address(), home.path().display());
        let types = TYPES.map(|name| format!("{name}:normal")).join(" ");
        let realm = |name| {
            format!(
                "{name} = {{\n kdc = {}\n kdc = {address}\n kdc_listen = {address}\n kdc_tcp_listen = {address}\n\
                 database_name = {folder}/{name}\n key_stash_file = {folder}/{name}.stash\n\
                 supported_enctypes = {types}\n max_renewable_life = 1d\n}}\n",
                dead.address()
            )
        };
        let conf = format!(
            "[libdefaults]\ndefault_realm = {REALM}\ndns_lookup_kdc = false\ndns_lookup_realm = false\n\
             dns_canonicalize_hostname = false\nudp_preference_limit = 1\n\
             [logging]\nkdc = FILE:{folder}/log\n[realms]\n{}{}",
            realm(REALM),
            realm(PARTNER)
        );
        fs::write(home.path().join("krb5.conf"), conf)?;
        let mut kdc = Self {
            home,
            address,
            process: None,
            _dead: dead,
        };
        for realm in [REALM, PARTNER] {
            kdc.run(&format!("kdb5_util -r {realm} create -s -P master"));
            kdc.run(&format!(
                "kadmin.local -r {realm} addprinc -pw trust krbtgt/{REALM}@{PARTNER}"
            ));
        }
        kdc.serve().await?;
        Ok(kdc)
    }

    pub async fn serve(&mut self) -> Result {
        let mut command = self.command(&format!("krb5kdc -n -r {REALM} -r {PARTNER}"));
        self.process = Some(Guarded::spawn(&mut command)?);
        support::wait_until("the KDC", async || {
            tokio::net::TcpStream::connect(&self.address).await.is_ok()
        })
        .await;
        Ok(())
    }

    pub fn stop(&mut self) {
        self.process = None;
    }

    /// Makes a principal with `options`, and gives the path of its keytab.
    pub fn keytab(&self, principal: &str, options: &str, types: &[&str]) -> String {
        let admin = format!("kadmin.local -r {}", principal.split_once('@').unwrap().1);
        let path = self.path(&format!("{}.keytab", principal.replace('/', "_")));
        let types = Vec::from_iter(types.iter().map(|name| format!("{name}:normal"))).join(",");
        self.run(&format!("{admin} addprinc -randkey {options} {principal}"));
        self.run(&format!("{admin} ktadd -k {path} -e {types} {principal}"));
        path
    }

    pub fn run(&self, line: &str) {
        let output = self.command(line).output().expect(line);
        assert!(output.status.success(), "{line}: {output:?}");
    }

    fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = Command::new(xtask::packages::find(words.next().unwrap()).unwrap());
        let conf = self.path("krb5.conf");
        command
            .args(words)
            .env("KRB5_CONFIG", &conf)
            .env("KRB5_KDC_PROFILE", &conf);
        command
    }

    pub fn path(&self, name: &str) -> String {
        self.home.path().join(name).display().to_string()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }
}

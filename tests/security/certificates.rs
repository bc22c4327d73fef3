//! Keys, certificates and stores, made with the tools that operators use.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

pub const STORE_PASSWORD: &str = "store-hunter2";
pub const KEY_PASSWORD: &str = "key-hunter2";

const LOOPBACK: &str = "subjectAltName=IP:127.0.0.1";
const EC: &str = "ec -pkeyopt ec_paramgen_curve:P-256";

pub struct Certificates(PathBuf);

impl Certificates {
    pub fn make() -> Self {
        let all = Self(Path::new(env!("CARGO_TARGET_TMPDIR")).join("certificates"));
        let _ = fs::remove_dir_all(&all.0);
        fs::create_dir_all(&all.0).unwrap();

        all.self_sign("root", EC, "keyUsage=keyCertSign");
        all.self_sign("selfsigned", EC, LOOPBACK);
        all.self_sign(
            "p521",
            "ec -pkeyopt ec_paramgen_curve:P-521",
            "keyUsage=keyCertSign",
        );
        all.issue("wide", "p521", EC, 2, LOOPBACK);
        // Everything else is signed by an intermediate, so each side must send its whole chain.
        all.issue("middle", "root", EC, 2, "basicConstraints=CA:TRUE");
        for (name, key, days, extension) in [
            ("broker", EC, 2, LOOPBACK),
            ("expired", EC, 0, LOOPBACK),
            ("misnamed", EC, 2, "subjectAltName=DNS:kafka.example"),
            (
                "hidden",
                EC,
                2,
                "subjectAltName=DNS:*.kafka.invalid,DNS:*.shop.kafka.us-east-1.invalid",
            ),
            ("nameless", EC, 2, "basicConstraints=CA:FALSE"),
            ("versionone", EC, 2, ""),
            ("client", "rsa:2048", 2, "extendedKeyUsage=clientAuth"),
        ] {
            all.issue(name, "middle", key, days, extension);
        }
        all.make_stores();
        all
    }

    fn make_stores(&self) {
        let (store, key) = (STORE_PASSWORD, KEY_PASSWORD);
        let import = format!("keytool -importcert -noprompt -file root.crt -storepass {store}");
        let convert = format!(
            "-importkeystore -srckeystore client.p12 -srcstorepass {store} -deststorepass {store}"
        );
        let encrypt = format!("openssl pkcs8 -topk8 -in client.key -passout pass:{key}");
        for command in [
            format!(
                "openssl pkcs12 -export -name client -in client.chain -inkey client.key -passout pass:{store} -out client.p12"
            ),
            format!(
                "openssl pkcs12 -export -nokeys -in root.crt -passout pass:{store} -out openssl-trust.p12"
            ),
            "openssl x509 -in root.crt -outform DER -out root.der".into(),
            "openssl rsa -in client.key -traditional -out pkcs1.key".into(),
            "openssl ec -in versionone.key -out sec1.key".into(),
            format!(
                "openssl rsa -in client.key -traditional -aes128 -passout pass:{key} -out old-style.key"
            ),
            format!("{encrypt} -v2 aes256 -out aes.key"),
            format!("{encrypt} -v2 des3 -out des3.key"),
            format!("{encrypt} -v1 PBE-SHA1-3DES -out pbe.key"),
            format!("{import} -storetype JKS -keystore trust.jks"),
            format!("{import} -storetype PKCS12 -keystore trust.p12"),
            format!(
                "keytool {convert} -srcalias client -destkeypass {key} -deststoretype JKS -destkeystore client.jks"
            ),
            format!(
                "keytool -J-Dkeystore.pkcs12.legacy {convert} -deststoretype PKCS12 -destkeystore really-p12.jks"
            ),
        ] {
            self.run(&command);
        }
    }

    /// `two.jks` and `two.p12`. In each, the key that no broker trusts comes first.
    pub fn make_stores_of_two_keys(&self) {
        let store = STORE_PASSWORD;
        self.run(&format!(
            "openssl pkcs12 -export -name a-stranger -in selfsigned.pem -passout pass:{store} -out stranger.p12"
        ));
        for (kind, file) in [("JKS", "two.jks"), ("PKCS12", "two.p12")] {
            for source in ["stranger.p12", "client.p12"] {
                self.run(&format!(
                    "keytool -importkeystore -srckeystore {source} -srcstorepass {store} \
                     -deststorepass {store} -deststoretype {kind} -destkeystore {file}"
                ));
            }
        }
    }

    fn self_sign(&self, name: &str, key: &str, extension: &str) {
        self.run(&format!(
            "openssl req -x509 -newkey {key} -nodes -subj /CN={name} -addext {extension} -keyout {name}.key -out {name}.crt"
        ));
        self.join(
            &format!("{name}.pem"),
            &[&format!("{name}.key"), &format!("{name}.crt")],
        );
    }

    /// Leaves `NAME.key`, `NAME.crt`, `NAME.chain`, and the key and the chain together in
    /// `NAME.pem`.
    fn issue(&self, name: &str, issuer: &str, key: &str, days: u32, extension: &str) {
        self.run(&format!(
            "openssl req -newkey {key} -nodes -subj /CN={name} -keyout {name}.key -out request"
        ));
        fs::write(self.path("extension"), extension).unwrap();
        let extensions = if extension.is_empty() {
            ""
        } else {
            "-extfile extension"
        };
        self.run(&format!(
            "openssl x509 -req -in request -CA {issuer}.crt -CAkey {issuer}.key -days {days} {extensions} -out {name}.crt"
        ));
        self.join(
            &format!("{name}.chain"),
            &[&format!("{name}.crt"), &format!("{issuer}.crt")],
        );
        self.join(
            &format!("{name}.pem"),
            &[&format!("{name}.key"), &format!("{name}.chain")],
        );
    }

    fn join(&self, name: &str, parts: &[&str]) {
        fs::write(
            self.path(name),
            parts.iter().map(|part| self.text(part)).collect::<String>(),
        )
        .unwrap();
    }

    pub fn run(&self, command: &str) -> String {
        let mut words = command.split_whitespace();
        let output = Command::new(words.next().unwrap())
            .args(words)
            .current_dir(&self.0)
            .output()
            .expect(command);
        assert!(output.status.success(), "{command}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn path(&self, name: &str) -> String {
        self.0.join(name).display().to_string()
    }

    pub fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }
}

//! Signature Version 4 for the one request that MSK wants. The library's signer presigns only in
//! the way of S3, which leaves the payload's hash out.

use std::time::Duration;

use reqsign_aws_v4::Credential;
use reqsign_core::time::Timestamp;
use ring::{digest, hmac};

pub(super) const ACTION: &str = "kafka-cluster:Connect";
const SERVICE: &str = "kafka-cluster";
const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const LONGEST_LIFETIME: Duration = Duration::from_secs(900);

/// `GET https://HOST/?Action=kafka-cluster:Connect`, signed in its query.
pub(super) struct PresignedConnect {
    pub(super) host: String,
    /// Those that start with `X-Amz-`.
    pub(super) parameters: Vec<(&'static str, String)>,
    pub(super) lifetime: Duration,
}

impl PresignedConnect {
    /// `time_left` is that of the credentials, which the request must not outlive.
    pub(super) fn new(
        host: String,
        region: &str,
        credential: &Credential,
        now_ms: i64,
        time_left: Option<Duration>,
    ) -> reqsign_core::Result<Self> {
        let now = Timestamp::from_millisecond(now_ms)?;
        let lifetime = time_left.map_or(LONGEST_LIFETIME, |left| left.min(LONGEST_LIFETIME));
        let scope = format!("{}/{region}/{SERVICE}/aws4_request", now.format_date());
        // The signature covers them in the order of their names.
        let mut parameters = vec![
            ("X-Amz-Algorithm", ALGORITHM.to_owned()),
            (
                "X-Amz-Credential",
                format!("{}/{scope}", credential.access_key_id),
            ),
            ("X-Amz-Date", now.format_iso8601()),
            ("X-Amz-Expires", lifetime.as_secs().to_string()),
        ];
        if let Some(token) = &credential.session_token {
            parameters.push(("X-Amz-Security-Token", token.clone()));
        }
        parameters.push(("X-Amz-SignedHeaders", "host".into()));
        let mut request = Self {
            host,
            parameters,
            lifetime,
        };

        let canonical = format!(
            "GET\n/\n{}\nhost:{}\n\nhost\n{}",
            request.query(),
            request.host,
            sha256("")
        );
        let to_sign = format!(
            "{ALGORITHM}\n{}\n{scope}\n{}",
            now.format_iso8601(),
            sha256(&canonical)
        );
        let mut signature = format!("AWS4{}", credential.secret_access_key).into_bytes();
        for part in scope.split('/').chain([&*to_sign]) {
            let key = hmac::Key::new(hmac::HMAC_SHA256, &signature);
            signature = hmac::sign(&key, part.as_bytes()).as_ref().to_vec();
        }
        request
            .parameters
            .push(("X-Amz-Signature", hex(&signature)));
        Ok(request)
    }

    /// The URL, with one more parameter that is not signed.
    pub(super) fn url_with(&self, (name, value): (&str, &str)) -> String {
        format!(
            "https://{}/?{}&{name}={}",
            self.host,
            self.query(),
            escaped(value)
        )
    }

    fn query(&self) -> String {
        let mut query = format!("Action={}", escaped(ACTION));
        for (name, value) in &self.parameters {
            query += &format!("&{name}={}", escaped(value));
        }
        query
    }
}

/// AWS escapes as RFC 3986 does, which differs from forms in three characters.
fn escaped(text: &str) -> String {
    let as_in_forms = String::from_iter(form_urlencoded::byte_serialize(text.as_bytes()));
    as_in_forms
        .replace('+', "%20")
        .replace('*', "%2A")
        .replace("%7E", "~")
}

fn sha256(text: &str) -> String {
    hex(digest::digest(&digest::SHA256, text.as_bytes()).as_ref())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

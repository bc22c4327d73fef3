//! A record as a line of JSON, which `produce --input json` reads. It is written piece by piece,
//! since a dump prints millions.

use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use ottla::ConsumerRecord;
use serde_json::Value;

use crate::{output::json_text, records::OffsetsRecordFields, schemas::DecodedParts};

pub fn write_record(
    record: &ConsumerRecord<'_>,
    parts: DecodedParts,
    fields: Option<OffsetsRecordFields>,
    line: &mut Vec<u8>,
) {
    line.push(b'{');
    if let Some(fields) = fields {
        let _ = write!(line, r#""decoded":{},"#, json_text(&fields.into_json()));
    }
    line.extend_from_slice(br#""headers":["#);
    for (index, header) in record.headers().enumerate() {
        if index > 0 {
            line.push(b',');
        }
        line.extend_from_slice(br#"{"key":"#);
        write_bytes(Some(header.key_bytes()), line);
        line.extend_from_slice(br#","value":"#);
        write_bytes(header.value(), line);
        line.push(b'}');
    }
    line.extend_from_slice(br#"],"key":"#);
    write_part(parts.key, record.key(), line);
    let _ = write!(
        line,
        r#","offset":{},"partition":{},"timestamp":{},"topic":"#,
        record.offset(),
        record.partition(),
        record.timestamp()
    );
    write_bytes(Some(record.topic().as_bytes()), line);
    line.extend_from_slice(br#","value":"#);
    write_part(parts.value, record.value(), line);
    line.extend_from_slice(b"}\n");
}

fn write_part(decoded: Option<Value>, bytes: Option<&[u8]>, line: &mut Vec<u8>) {
    match decoded {
        Some(value) => line.extend_from_slice(json_text(&value).as_bytes()),
        None => write_bytes(bytes, line),
    }
}

/// A string if the bytes are UTF-8, and otherwise an object, so that nothing is lost or mistaken.
fn write_bytes(bytes: Option<&[u8]>, line: &mut Vec<u8>) {
    const DELETE: u8 = 0x7f;
    let Some(bytes) = bytes else {
        return line.extend_from_slice(b"null");
    };
    match str::from_utf8(bytes) {
        // JSON itself escapes every other character of ASCII that steers a terminal.
        Ok(text) if text.is_ascii() && !bytes.contains(&DELETE) => {
            let _ = serde_json::to_writer(line, text);
        }
        Ok(text) => line.extend_from_slice(json_text(&text.into()).as_bytes()),
        Err(_) => {
            let _ = write!(line, r#"{{"base64":"{}"}}"#, BASE64_STANDARD.encode(bytes));
        }
    }
}

//! Format strings for records, with the letters of kcat's `-f`.

use std::{fmt::Display, io::Write};

use ottla::ConsumerRecord;

use crate::{Result, output::Printer, time::shown_time};

#[derive(Clone)]
pub struct Format(Vec<Piece>);

#[derive(Clone)]
enum Piece {
    Text(Vec<u8>),
    Key,
    KeyLength,
    Value,
    ValueLength,
    Headers,
    Topic,
    Partition,
    Offset,
    Timestamp,
    DateTime,
}

/// A record's key and value after any decoding, and what stands for a null.
pub struct Shown<'a> {
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub null_marker: &'a str,
}

impl Format {
    /// The value on a line, after the key if there is a separator.
    pub fn line(key_separator: Option<&str>) -> Self {
        let mut pieces = Vec::new();
        if let Some(separator) = key_separator {
            pieces.extend([Piece::Key, Piece::Text(separator.into())]);
        }
        pieces.extend([Piece::Value, Piece::Text(b"\n".into())]);
        Self(pieces)
    }

    pub fn parse(text: &str) -> Result<Self> {
        let (mut pieces, mut letters) = (Vec::new(), text.chars());
        while let Some(letter) = letters.next() {
            let piece = match letter {
                '%' => field(letters.next())?,
                '\\' => Piece::Text(vec![escape(&mut letters)?]),
                other => Piece::Text(other.to_string().into()),
            };
            match (pieces.last_mut(), piece) {
                (Some(Piece::Text(before)), Piece::Text(more)) => before.extend(more),
                (_, piece) => pieces.push(piece),
            }
        }
        Ok(Self(pieces))
    }

    pub fn write(&self, record: &ConsumerRecord<'_>, shown: &Shown<'_>, out: &mut Printer) {
        let null = shown.null_marker.as_bytes();
        let length = |bytes: Option<&[u8]>| bytes.map_or(-1, |bytes| bytes.len() as i64);
        for piece in &self.0 {
            match piece {
                Piece::Text(text) => out.buffer().extend_from_slice(text),
                Piece::Key => out.bytes(shown.key.unwrap_or(null)),
                Piece::KeyLength => plain(length(record.key()), out),
                Piece::Value => out.bytes(shown.value.unwrap_or(null)),
                Piece::ValueLength => plain(length(record.value()), out),
                Piece::Headers => write_headers(record, out),
                Piece::Topic => out.bytes(record.topic().as_bytes()),
                Piece::Partition => plain(record.partition(), out),
                Piece::Offset => plain(record.offset(), out),
                Piece::Timestamp => plain(record.timestamp(), out),
                Piece::DateTime => plain(shown_time(record.timestamp()).unwrap_or_default(), out),
            }
        }
    }
}

fn field(letter: Option<char>) -> Result<Piece> {
    Ok(match letter {
        Some('k') => Piece::Key,
        Some('K') => Piece::KeyLength,
        Some('s') => Piece::Value,
        Some('S') => Piece::ValueLength,
        Some('h') => Piece::Headers,
        Some('t') => Piece::Topic,
        Some('p') => Piece::Partition,
        Some('o') => Piece::Offset,
        Some('T') => Piece::Timestamp,
        Some('d') => Piece::DateTime,
        Some('%') => Piece::Text(b"%".into()),
        _ => {
            return Err("a % must be followed by one of k, K, s, S, h, t, p, o, T, d and %".into());
        }
    })
}

fn escape(letters: &mut impl Iterator<Item = char>) -> Result<u8> {
    let byte = match letters.next() {
        Some('n') => Some(b'\n'),
        Some('r') => Some(b'\r'),
        Some('t') => Some(b'\t'),
        Some('\\') => Some(b'\\'),
        Some('x') => {
            let mut digit = || letters.next()?.to_digit(16);
            digit()
                .zip(digit())
                .map(|(high, low)| (high * 16 + low) as u8)
        }
        _ => None,
    };
    Ok(byte.ok_or(r"a \ must be followed by n, r, t, \ or x and two hexadecimal digits")?)
}

/// As `key=value,key=value`. A header whose value is null is its key alone.
fn write_headers(record: &ConsumerRecord<'_>, out: &mut Printer) {
    for (index, header) in record.headers().enumerate() {
        if index > 0 {
            out.buffer().push(b',');
        }
        out.bytes(header.key_bytes());
        if let Some(value) = header.value() {
            out.buffer().push(b'=');
            out.bytes(value);
        }
    }
}

fn plain(figure: impl Display, out: &mut Printer) {
    let _ = write!(out.buffer(), "{figure}");
}

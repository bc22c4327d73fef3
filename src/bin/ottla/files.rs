//! The files that arguments name.

use std::{fs::File, io::Read, path::Path};

use crate::Result;

pub fn read_text(path: &Path, limit_mib: u64) -> Result<String> {
    let (mut text, limit) = (String::new(), limit_mib << 20);
    let read = File::open(path).and_then(|file| file.take(limit + 1).read_to_string(&mut text));
    match read {
        Ok(length) if length as u64 > limit => {
            Err(format!("{} is over the limit of {limit_mib} MiB", path.display()).into())
        }
        Ok(_) => Ok(text),
        Err(cause) => Err(format!("cannot read {}: {cause}", path.display()).into()),
    }
}

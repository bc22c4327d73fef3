//! The crates that do ottla's work on bytes, beside the usual ones: `cargo bench --bench libraries`.

use std::{
    hint::black_box,
    io::{Read, Write},
    time::{Duration, Instant},
};

use crc_fast::CrcAlgorithm;
use flate2::{Compression, read::DeflateDecoder, write::DeflateEncoder};
use support::Result;

/// The default `batch.size`.
const BATCH_BYTES: usize = 16 << 10;
const ROUNDS: usize = 2000;

fn main() -> Result {
    let events = (1..=BATCH_BYTES as u64).flat_map(|number| {
        let id = number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16;
        let (kind, cents) = (["placed", "paid", "sent"][id as usize % 3], id % 9973);
        format!(r#"{{"id":"{id:012x}","type":"{kind}","cents":{cents}}}"#).into_bytes()
    });
    let batch = &Vec::from_iter(events.take(BATCH_BYTES))[..];
    let mut out = vec![0; 2 * BATCH_BYTES];

    measure("CRC-32C, crc-fast", || {
        Ok(crc_fast::checksum(
            CrcAlgorithm::Crc32Iscsi,
            black_box(batch),
        ))
    })?;
    measure("CRC-32C, crc32c", || Ok(crc32c::crc32c(black_box(batch))))?;

    let packed = lz4::block::compress(batch, None, false)?;
    measure("compress, lz4", || {
        Ok(lz4::block::compress_to_buffer(
            batch, None, false, &mut out,
        )?)
    })?;
    measure("compress, lz4_flex", || {
        Ok(lz4_flex::block::compress_into(batch, &mut out)?)
    })?;
    measure("decompress, lz4", || {
        let size = Some(BATCH_BYTES as i32);
        Ok(lz4::block::decompress_to_buffer(&packed, size, &mut out)?)
    })?;
    measure("decompress, lz4_flex", || {
        Ok(lz4_flex::block::decompress_into(&packed, &mut out)?)
    })?;

    let packed = miniz_oxide::deflate::compress_to_vec(batch, 6);
    measure("deflate, zlib-rs", || {
        let mut encoder = DeflateEncoder::new(Vec::new(), Compression::new(6));
        encoder.write_all(batch)?;
        Ok(encoder.finish()?)
    })?;
    measure("deflate, miniz_oxide", || {
        Ok(miniz_oxide::deflate::compress_to_vec(batch, 6))
    })?;
    measure("inflate, zlib-rs", || {
        let mut plain = Vec::new();
        DeflateDecoder::new(&packed[..]).read_to_end(&mut plain)?;
        Ok(plain)
    })?;
    measure("inflate, miniz_oxide", || {
        miniz_oxide::inflate::decompress_to_vec(&packed).map_err(|error| error.to_string().into())
    })
}

fn measure<T>(name: &str, mut work: impl FnMut() -> Result<T>) -> Result {
    let mut fastest = Duration::MAX;
    for _ in 0..ROUNDS {
        let start = Instant::now();
        black_box(work()?);
        fastest = fastest.min(start.elapsed());
    }
    println!("{name:22} {:8.2} µs", fastest.as_secs_f64() * 1e6);
    Ok(())
}

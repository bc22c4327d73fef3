use std::io::Write;

use bytes::Bytes;
use proptest::prelude::*;

use super::{
    batch::{at, set},
    *,
};
use crate::error::ErrorKind;

const LIMIT: usize = 8 << 20;

fn build(records: &[RecordParts<'_>], compression: Compression) -> RecordBatch {
    let mut builder = BatchBuilder::new(&BufferPool::new(0), 0);
    records.iter().for_each(|record| builder.append(record));
    let mut sealed = builder.seal();
    sealed
        .compress(&mut Compressor::new(compression, None).unwrap())
        .unwrap();
    sealed.finish(Stamp::NONE)
}

fn valued(value: &[u8]) -> RecordParts<'_> {
    RecordParts {
        value: Some(value),
        ..RecordParts::default()
    }
}

/// A batch whose payload is `packed`, as another client's codec might have made it.
fn foreign(compression: Compression, packed: &[u8]) -> RecordBatch {
    let mut bytes = build(&[valued(b"")], Compression::None).bytes()[..BATCH_HEADER_LEN].to_vec();
    bytes[at::FLAGS] = compression as u8;
    bytes.extend(packed);
    RecordBatch(bytes.into())
}

fn decode(compression: Compression, packed: &[u8]) -> Bytes {
    Decompressor::default()
        .records(&foreign(compression, packed), LIMIT)
        .unwrap()
}

fn built_codecs() -> impl Iterator<Item = Compression> {
    Compression::ALL
        .into_iter()
        .filter(|codec| Compressor::new(*codec, None).is_ok())
}

/// Text that spans several blocks of every codec.
fn long_text() -> Vec<u8> {
    (0..30_000)
        .flat_map(|n| format!("line {n} ").into_bytes())
        .collect()
}

#[test]
fn nulls_empties_repeated_headers_and_distant_times_survive_every_codec() {
    let headers = [
        Header::new("a", "1"),
        Header::null("a"),
        Header::new("", ""),
        Header::new("a", "2"),
    ];
    let (text, day) = (long_text(), 86_400_000);
    let records = [
        RecordParts {
            timestamp: 30 * day,
            key: None,
            value: Some(b""),
            headers: &headers,
        },
        RecordParts {
            timestamp: 90 * day,
            key: Some(b""),
            value: None,
            headers: &[],
        },
        RecordParts {
            timestamp: 0,
            key: Some(b"k"),
            value: Some(&text),
            headers: &[],
        },
    ];
    for codec in built_codecs() {
        let batch = RecordBatch::split_from(&mut build(&records, codec).0)
            .unwrap()
            .unwrap();
        batch.check_crc().unwrap();
        assert_eq!(
            (
                batch.compression().unwrap(),
                batch.count(),
                batch.max_timestamp()
            ),
            (codec, 3, 90 * day)
        );
        let plain = Decompressor::default().records(&batch, LIMIT).unwrap();
        let mut rest = &plain[..];
        for (index, sent) in records.iter().enumerate() {
            let read = split_record(&mut rest).unwrap();
            assert_eq!(
                (read.offset_delta, read.key, read.value),
                (index as i32, sent.key, sent.value)
            );
            assert_eq!(
                batch.base_timestamp() + read.timestamp_delta,
                sent.timestamp
            );
            assert_eq!(read.headers.get("a"), (index == 0).then_some(&b"2"[..]));
            assert_eq!(read.headers.collect::<Vec<_>>(), sent.headers);
        }
        assert!(rest.is_empty());
    }
}

#[test]
fn a_batch_cut_at_any_byte_is_no_batch_and_no_error() {
    let whole = build(&[valued(b"value")], Compression::None).0;
    for len in 0..whole.len() {
        let mut log = whole.slice(..len);
        assert_eq!(
            (RecordBatch::split_from(&mut log).unwrap(), log.len()),
            (None, len)
        );
    }
}

#[test]
fn a_bad_length_an_old_magic_byte_and_a_flipped_bit_are_errors_at_their_offset() {
    let good = build(&[valued(b"value")], Compression::None).placed(42, 0, None);
    let failure = |change: fn(&mut [u8])| {
        let mut bytes = good.bytes().to_vec();
        change(&mut bytes);
        let error = RecordBatch::split_from(&mut bytes.into())
            .and_then(|batch| batch.unwrap().check_crc())
            .unwrap_err();
        assert_eq!(error.offset(), Some(42));
        error.kind()
    };
    assert_eq!(
        failure(|bytes| set(bytes, at::LENGTH, (-1i32).to_be_bytes())),
        ErrorKind::Corrupt
    );
    assert_eq!(
        failure(|bytes| set(bytes, at::LENGTH, 48i32.to_be_bytes())),
        ErrorKind::Corrupt
    );
    assert_eq!(
        failure(|bytes| bytes[at::MAGIC] = 1),
        ErrorKind::Unsupported
    );
    assert_eq!(
        failure(|bytes| bytes[BATCH_HEADER_LEN + 7] ^= 1),
        ErrorKind::Corrupt
    );
}

#[test]
fn markers_and_new_stamps_read_back() {
    assert_eq!(
        RecordBatch::marker(7, 1, true, 0).control_type().unwrap(),
        Some(ControlType::Commit)
    );
    let abort = RecordBatch::marker(7, 1, false, 0).placed(5, 3, Some(99));
    assert_eq!(abort.control_type().unwrap(), Some(ControlType::Abort));
    assert!(abort.is_control() && abort.has_log_append_time() && abort.check_crc().is_ok());
    assert_eq!(
        (
            abort.last_offset(),
            abort.leader_epoch(),
            abort.max_timestamp()
        ),
        (5, Some(3), 99)
    );

    let stamp = Stamp {
        producer_id: 9,
        producer_epoch: 2,
        base_sequence: i32::MAX,
        transactional: true,
    };
    let batch = build(&[valued(b"value")], Compression::None).restamped(stamp);
    assert!(batch.stamp() == stamp && batch.check_crc().is_ok());
}

#[test]
fn a_decompression_bomb_is_refused() {
    let zeros = vec![0; 2 << 20];
    for codec in built_codecs().skip(1) {
        let error = Decompressor::default()
            .records(&build(&[valued(&zeros)], codec), 100_000)
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TooLarge, "{codec}");
    }
}

#[test]
fn dropped_output_is_reused() {
    let text = long_text();
    for codec in built_codecs().skip(1) {
        let (batch, mut decompressor) = (build(&[valued(&text)], codec), Decompressor::default());
        let mut records = || decompressor.records(&batch, LIMIT).unwrap();
        let first = records().as_ptr();
        let held = records();
        assert_eq!(first, held.as_ptr(), "{codec}");
        assert_ne!(first, records().as_ptr(), "{codec}");
    }
}

#[cfg(feature = "snappy")]
#[test]
fn snappy_is_read_raw_or_in_chunks_with_either_byte_order() {
    let text = long_text();
    let raw = |plain: &[u8]| snap::raw::Encoder::new().compress_vec(plain).unwrap();
    assert_eq!(decode(Compression::Snappy, &raw(&text)), text);
    assert_eq!(decode(Compression::Snappy, &raw(b"ab")), &b"ab"[..]);
    for version in [1u32.to_be_bytes(), 1u32.to_le_bytes()] {
        let mut framed = [&b"\x82SNAPPY\0"[..], &version, &version].concat();
        for chunk in text.chunks(50_000).map(raw) {
            framed.extend((chunk.len() as u32).to_be_bytes().iter().chain(&chunk));
        }
        assert_eq!(decode(Compression::Snappy, &framed), text);
    }
}

#[cfg(feature = "lz4")]
#[test]
fn lz4_frames_agree_with_the_reference_library_both_ways() {
    use lz4::{BlockMode, BlockSize, ContentChecksum, liblz4::BlockChecksum};
    // The noise makes blocks that are stored as they are.
    let mut text = long_text();
    text.extend((0..40_000u32).flat_map(|n| {
        crc32c::crc32c(&n.to_le_bytes())
            .wrapping_mul(n)
            .to_le_bytes()
    }));
    for size in [BlockSize::Max64KB, BlockSize::Max4MB] {
        let mut frame = lz4::EncoderBuilder::new();
        frame
            .block_mode(BlockMode::Independent)
            .block_size(size)
            .content_size(text.len() as u64);
        frame
            .checksum(ContentChecksum::ChecksumEnabled)
            .block_checksum(BlockChecksum::BlockChecksumEnabled);
        let mut encoder = frame.build(Vec::new()).unwrap();
        encoder.write_all(&text).unwrap();
        assert_eq!(decode(Compression::Lz4, &encoder.finish().0), text);
    }
    let ours = Compressor::new(Compression::Lz4, None)
        .unwrap()
        .compress(&text)
        .unwrap()
        .unwrap();
    let mut read = Vec::new();
    std::io::copy(&mut lz4::Decoder::new(ours.as_ref()).unwrap(), &mut read).unwrap();
    assert_eq!(read, text);
}

#[cfg(feature = "zstd")]
#[test]
fn zstd_is_read_without_a_content_size() {
    let mut encoder = zstd::Encoder::new(Vec::new(), 3).unwrap();
    encoder.write_all(&long_text()).unwrap();
    let packed = encoder.finish().unwrap();
    assert_eq!(decode(Compression::Zstd, &packed), long_text());
    let error = Decompressor::default()
        .records(&foreign(Compression::Zstd, &packed), 100_000)
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TooLarge);
}

#[cfg(all(feature = "gzip", feature = "lz4", feature = "zstd"))]
#[test]
fn levels_take_effect_and_are_checked() {
    let text = long_text();
    for (codec, fast, small) in [
        (Compression::Gzip, 1, 9),
        (Compression::Lz4, 9, 12),
        (Compression::Zstd, -5, 3),
    ] {
        let size = |level| {
            Compressor::new(codec, Some(level))
                .unwrap()
                .compress(&text)
                .unwrap()
                .unwrap()
                .len()
        };
        assert!(size(small) < size(fast), "{codec}");
        assert_eq!(
            Compressor::new(codec, Some(23)).err().unwrap().kind(),
            ErrorKind::Config
        );
    }
}

proptest! {
    #[test]
    fn varints_round_trip(value: i64, shift in 0..64) {
        let (value, mut out) = (value >> shift, [0; 10]);
        let len = varint::put(&mut out, 0, value);
        prop_assert_eq!((len, varint::take(&mut &out[..len])), (varint::len(value), Some(value)));
    }

    #[test]
    fn damaged_records_never_panic_or_pass_the_limit(index: prop::sample::Index, byte: u8) {
        let headers = [Header::new("name", "value")];
        let records = [RecordParts { headers: &headers, ..valued(&[7; 40]) }; 8];
        for codec in built_codecs() {
            let mut bytes = build(&records, codec).bytes().to_vec();
            *index.get_mut(&mut bytes[BATCH_HEADER_LEN..]) = byte;
            let plain = Decompressor::default().records(&RecordBatch(bytes.into()), 1000).unwrap_or_default();
            prop_assert!(plain.len() <= 1000);
            let mut rest = &plain[..];
            while let Some(record) = split_record(&mut rest) {
                prop_assert_eq!(record.headers.len(), record.headers.count());
            }
        }
    }
}

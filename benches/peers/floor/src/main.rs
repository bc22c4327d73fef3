//! The least that a client can do under the driver contract of docs/performance.md: one thread, one broker, no metadata,
//! no linger, no retries, no timeouts, and a panic on any error. It marks the limit; it is no model for a client.

use std::{
    collections::HashMap,
    io::{Read, Write},
    net::TcpStream,
    time::Instant,
};

use bytes::{Buf, BufMut};

const BATCH_BYTES: usize = 256 << 10;
const REQUEST_BYTES: usize = 1 << 20;
const BATCH_HEADER: usize = 61;

struct Job<'a> {
    bootstrap: &'a str,
    topic: &'a str,
    partitions: usize,
    codec: i16,
    values: Vec<&'a [u8]>,
    keys: Vec<String>,
}

fn start_request(out: &mut Vec<u8>, api: i16, version: i16) {
    out.clear();
    out.put_i32(0);
    out.put_i16(api);
    out.put_i16(version);
    out.put_i32(0);
    out.put_i16(-1);
}

fn put_topic(out: &mut Vec<u8>, topic: &str, partitions: usize) {
    out.put_i32(1);
    out.put_i16(topic.len() as i16);
    out.put_slice(topic.as_bytes());
    out.put_i32(partitions as i32);
}

fn patch(out: &mut [u8], at: usize, value: u32) {
    out[at..at + 4].copy_from_slice(&value.to_be_bytes());
}

fn send(socket: &mut TcpStream, out: &mut [u8]) {
    patch(out, 0, out.len() as u32 - 4);
    socket.write_all(out).unwrap();
}

fn receive<'a>(socket: &mut TcpStream, buffer: &'a mut Vec<u8>) -> &'a [u8] {
    let mut size = [0; 4];
    socket.read_exact(&mut size).unwrap();
    let size = u32::from_be_bytes(size) as usize;
    buffer.resize(size.max(buffer.len()), 0);
    socket.read_exact(&mut buffer[..size]).unwrap();
    &buffer[4..size]
}

fn connect(job: &Job) -> TcpStream {
    let socket = TcpStream::connect(job.bootstrap).unwrap();
    socket.set_nodelay(true).unwrap();
    socket
}

fn zigzag(value: i32) -> u32 {
    ((value << 1) ^ (value >> 31)) as u32
}

fn put_varint(out: &mut Vec<u8>, value: i32) {
    let mut rest = zigzag(value);
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

fn varint_len(value: i32) -> usize {
    (32 - (zigzag(value) | 1).leading_zeros() as usize).div_ceil(7)
}

fn get_varint(input: &mut &[u8]) -> i64 {
    let (mut value, mut shift) = (0u64, 0);
    loop {
        let byte = input.get_u8();
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return (value >> 1) as i64 ^ -((value & 1) as i64);
        }
        shift += 7;
    }
}

#[derive(Clone, Default)]
struct Batch {
    records: Vec<u8>,
    count: i32,
    sequence: i32,
}

fn produce(job: &Job, n: usize) -> (usize, u64) {
    let (mut socket, mut out, mut reply) = (connect(job), Vec::new(), Vec::new());
    let producer_id = loop {
        start_request(&mut out, 22, 0);
        out.put_i16(-1);
        out.put_i32(60_000);
        send(&mut socket, &mut out);
        let mut answer = &receive(&mut socket, &mut reply)[4..];
        if answer.get_i16() == 0 {
            break answer.get_i64();
        }
    };
    let mut zstd = zstd::bulk::Compressor::new(3).unwrap();
    let mut packed = Vec::with_capacity(2 * BATCH_BYTES);
    let mut batches = vec![Batch::default(); job.partitions];
    let (mut sticky, mut buffered, mut in_flight) = (0, 0, 0);
    let (mut values, mut keys) = (job.values.iter().cycle(), job.keys.iter().cycle());
    for i in 1..=n {
        let (value, key) = (values.next().unwrap(), keys.next().map(String::as_bytes));
        let batch = &mut batches[key.map_or(sticky, |k| crc32c::crc32c(k) as usize % job.partitions)];
        let (key_len, value_len) = (key.map_or(-1, |k| k.len() as i32), value.len() as i32);
        let key = key.unwrap_or_default();
        let size = 3 + varint_len(batch.count) + varint_len(key_len) + key.len() + varint_len(value_len) + value.len();
        put_varint(&mut batch.records, size as i32);
        batch.records.put_u16(0);
        put_varint(&mut batch.records, batch.count);
        put_varint(&mut batch.records, key_len);
        batch.records.extend_from_slice(key);
        put_varint(&mut batch.records, value_len);
        batch.records.extend_from_slice(value);
        batch.records.push(0);
        batch.count += 1;
        buffered += size;
        let mut full = batch.records.len() + size > BATCH_BYTES;
        if full && key_len < 0 {
            sticky = (sticky + 1) % job.partitions;
            full = batches[sticky].count > 0;
        }
        if !full && buffered < REQUEST_BYTES && i < n {
            continue;
        }

        start_request(&mut out, 0, 7);
        out.put_i16(-1);
        out.put_i16(-1);
        out.put_i32(30_000);
        put_topic(&mut out, job.topic, batches.iter().filter(|b| b.count > 0).count());
        let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
        for (partition, batch) in batches.iter_mut().enumerate().filter(|(_, b)| b.count > 0) {
            out.put_i32(partition as i32);
            out.put_i32(0);
            let start = out.len();
            out.put_bytes(0, 12);
            out.put_i32(-1);
            out.put_u8(2);
            out.put_u32(0);
            out.put_i16(job.codec);
            out.put_i32(batch.count - 1);
            out.put_i64(now);
            out.put_i64(now);
            out.put_i64(producer_id);
            out.put_i16(0);
            out.put_i32(batch.sequence);
            out.put_i32(batch.count);
            match job.codec {
                0 => out.extend_from_slice(&batch.records),
                3 => {
                    let mut builder = lz4::EncoderBuilder::new();
                    builder.block_mode(lz4::BlockMode::Independent).checksum(lz4::ContentChecksum::NoChecksum);
                    builder.block_checksum(lz4::liblz4::BlockChecksum::NoBlockChecksum);
                    let mut encoder = builder.build(&mut out).unwrap();
                    encoder.write_all(&batch.records).unwrap();
                    encoder.finish().1.unwrap();
                }
                _ => {
                    zstd.compress_to_buffer(&batch.records, &mut packed).unwrap();
                    out.extend_from_slice(&packed);
                }
            }
            let (size, crc) = ((out.len() - start) as u32, crc32c::crc32c(&out[start + 21..]));
            patch(&mut out, start - 4, size);
            patch(&mut out, start + 8, size - 12);
            patch(&mut out, start + 17, crc);
            batch.sequence += std::mem::take(&mut batch.count);
            batch.records.clear();
        }
        send(&mut socket, &mut out);
        (buffered, in_flight) = (0, in_flight + 1);
        while in_flight > if i < n { 4 } else { 0 } {
            let partitions = &receive(&mut socket, &mut reply)[10 + job.topic.len()..];
            partitions.chunks_exact(30).for_each(|p| assert_eq!((&p[4..]).get_i16(), 0, "the broker refused a batch"));
            in_flight -= 1;
        }
    }
    (n, 0)
}

fn consume(job: &Job, n: usize) -> (usize, u64) {
    let (mut socket, mut out, mut reply) = (connect(job), Vec::new(), Vec::new());
    let mut offsets = vec![0; job.partitions];
    let mut fetch = |socket: &mut TcpStream, offsets: &[i64]| {
        start_request(&mut out, 1, 10);
        [-1, 500, 1, 8 << 20].into_iter().for_each(|field| out.put_i32(field));
        out.put_u8(0);
        out.put_i32(0);
        out.put_i32(-1);
        put_topic(&mut out, job.topic, job.partitions);
        for (partition, &offset) in offsets.iter().enumerate() {
            out.put_i32(partition as i32);
            out.put_i32(-1);
            out.put_i64(offset);
            out.put_i64(-1);
            out.put_i32(1 << 20);
        }
        out.put_i32(0);
        send(socket, &mut out);
    };
    let mut zstd = zstd::bulk::Decompressor::new().unwrap();
    let mut plain = Vec::with_capacity(16 << 20);
    let (mut count, mut sum) = (0, 0);
    fetch(&mut socket, &offsets);
    while count < n {
        let mut answer = &receive(&mut socket, &mut reply)[16 + job.topic.len()..];
        let mut batches = Vec::new();
        for _ in 0..answer.get_i32() {
            let partition = answer.get_i32() as usize;
            assert_eq!(answer.get_i16(), 0, "the broker refused a fetch");
            answer.advance(28);
            let size = answer.get_i32().max(0) as usize;
            let mut log;
            (log, answer) = answer.split_at(size);
            while let Some(batch) = log.get(8..12).and_then(|mut size| log.split_off(..12 + size.get_i32() as usize)) {
                offsets[partition] = (&batch[..]).get_i64() + i64::from((&batch[23..]).get_i32()) + 1;
                batches.push(batch);
            }
        }
        fetch(&mut socket, &offsets);
        for batch in batches {
            assert_eq!(crc32c::crc32c(&batch[21..]), (&batch[17..]).get_u32());
            let mut records = &batch[BATCH_HEADER..];
            if batch[22] & 7 != 0 {
                plain.clear();
                match batch[22] & 7 {
                    3 => lz4::Decoder::new(records).unwrap().read_to_end(&mut plain).unwrap(),
                    _ => zstd.decompress_to_buffer(records, &mut plain).unwrap(),
                };
                records = &plain;
            }
            while !records.is_empty() {
                let size = get_varint(&mut records) as usize;
                let mut record = &records.split_off(..size).unwrap()[1..];
                let (_timestamp, _offset) = (get_varint(&mut record), get_varint(&mut record));
                let key_len = get_varint(&mut record).max(0) as usize;
                record.advance(key_len);
                let value_len = get_varint(&mut record) as usize;
                (count, sum) = (count + 1, sum + value_len as u64 + u64::from(record[value_len - 1]));
            }
        }
    }
    (count, sum)
}

fn main() {
    let args: Vec<String> = std::env::args().collect();
    let args: HashMap<&str, &str> = args.iter().filter_map(|a| a.split_once('=')).collect();
    let number = |name: &str| args[name].parse::<usize>().unwrap();
    let corpus = std::fs::read(args["corpus"]).unwrap();
    let job = Job {
        bootstrap: args["bootstrap"],
        topic: args["topic"],
        partitions: number("partitions"),
        codec: HashMap::from([("none", 0), ("lz4", 3), ("zstd", 4)])[args["codec"]],
        values: corpus.chunks_exact(number("size")).collect(),
        keys: (0..number("keys")).map(|k| format!("key-{k:08}")).collect(),
    };
    let pass = if args["mode"] == "produce" { produce } else { consume };

    pass(&job, number("warmup"));
    let (wall, cpu) = (Instant::now(), cpu_time::ProcessTime::now());
    let (records, sum) = pass(&job, number("records"));
    let (wall, cpu) = (wall.elapsed().as_secs_f64(), cpu.elapsed().as_secs_f64());
    println!(r#"{{"records":{records},"sum":{sum},"wall_s":{wall},"cpu_s":{cpu}}}"#);
}

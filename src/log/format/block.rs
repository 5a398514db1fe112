//! The unit of checksumming and compression, in files and on the wire.
//!
//! Invariant: nothing is decompressed or parsed before its checksum has been checked.
//!
//! Layout: CRC-32 of the rest, body length, raw length (all `u32`, little-endian), codec byte, body.

use std::cell::RefCell;

use bytes::Bytes;
use serde::Serialize;
use zstd::bulk::{Compressor, Decompressor};
use zstd::zstd_safe::{CParameter, ParamSwitch};

use crate::codec::{Malformed, Reader};

pub const HEADER_BYTES: usize = 13;
pub const MAX_RAW_BYTES: usize = i32::MAX as usize;
/// Below this, compression costs more time than it saves space.
const COMPRESS_FROM: usize = 512;
const ZSTD_LEVEL: i32 = 1;
/// Frames are soon sealed and gone. This is quicker than 1, for 2% more bytes.
const LZ4_ACCELERATION: i32 = 4;
/// A larger buffer is not kept for the next block.
const KEEP_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    Plain = 0,
    Lz4 = 1,
    Zstd = 2,
}

thread_local! {
    static COMPRESSOR: RefCell<Option<Compressor<'static>>> = RefCell::new(compressor().ok());
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
    /// Where a body is packed or unpacked to. It keeps its length, as zeroing it anew would cost a tenth of LZ4's time.
    static BODY: RefCell<Vec<u8>> = RefCell::default();
}

/// It looks for matches at wider steps than its level would, which saves a tenth of the time for 1% more bytes.
/// That would also turn off the compression of literals, such as the digits of UUIDs, which are worth a quarter.
fn compressor() -> std::io::Result<Compressor<'static>> {
    let mut compressor = Compressor::new(ZSTD_LEVEL)?;
    compressor.set_parameter(CParameter::TargetLength(2))?;
    compressor.set_parameter(CParameter::MinMatch(7))?;
    compressor.set_parameter(CParameter::LiteralCompressionMode(ParamSwitch::Enable))?;
    Ok(compressor)
}

/// Appends a block to `out`. `raw` is at most [`MAX_RAW_BYTES`] long.
pub fn pack(out: &mut Vec<u8>, raw: &[u8], codec: Codec) {
    BODY.with_borrow_mut(|buffer| {
        let (body, codec) = compress(buffer, raw, codec).map_or((raw, Codec::Plain), |body| (body, codec));
        out.reserve(HEADER_BYTES + body.len());
        out.extend_from_slice(&header(body, raw.len(), codec));
        out.extend_from_slice(body);
        if buffer.capacity() > KEEP_BYTES {
            *buffer = Vec::new();
        }
    });
}

/// What makes a block of `body`.
pub fn header(body: &[u8], raw_len: usize, codec: Codec) -> [u8; HEADER_BYTES] {
    let mut header = [0; HEADER_BYTES];
    header[4..8].copy_from_slice(&(body.len() as u32).to_le_bytes());
    header[8..12].copy_from_slice(&(raw_len as u32).to_le_bytes());
    header[12] = codec as u8;
    let mut crc = crc32fast::Hasher::new();
    crc.update(&header[4..]);
    crc.update(body);
    header[..4].copy_from_slice(&crc.finalize().to_le_bytes());
    header
}

/// `None` unless that makes it shorter.
fn compress<'a>(buffer: &'a mut Vec<u8>, raw: &[u8], codec: Codec) -> Option<&'a [u8]> {
    if codec == Codec::Plain || raw.len() < COMPRESS_FROM {
        return None;
    }
    let room = lz4::block::compress_bound(raw.len()).ok()?.max(zstd::zstd_safe::compress_bound(raw.len()));
    if buffer.len() < room {
        *buffer = vec![0; room + room / 8];
    }
    let len = match codec {
        Codec::Lz4 => {
            let mode = lz4::block::CompressionMode::FAST(LZ4_ACCELERATION);
            lz4::block::compress_to_buffer(raw, Some(mode), false, buffer).ok()
        }
        _ => COMPRESSOR.with_borrow_mut(|zstd| zstd.as_mut()?.compress_to_buffer(raw, &mut buffer[..]).ok()),
    };
    len.filter(|len| *len < raw.len()).map(|len| &buffer[..len])
}

pub fn pack_record(out: &mut Vec<u8>, record: &impl Serialize) {
    let raw = postcard::to_stdvec(record).expect("records are plain data, which always serialises");
    pack(out, &raw, Codec::Plain);
}

/// The length of a whole block, from its header. It is not yet checked.
pub fn stored_len(header: &[u8; HEADER_BYTES]) -> usize {
    HEADER_BYTES + u32::from_le_bytes([header[4], header[5], header[6], header[7]]) as usize
}

/// The length of a block's content.
pub fn raw_len(stored: &[u8]) -> Result<usize, Malformed> {
    Ok(u32::from_le_bytes(Reader(stored.get(8..).ok_or(Malformed)?).array()?) as usize)
}

pub fn check(stored: &[u8]) -> Result<(), Malformed> {
    let header = Reader(stored).array()?;
    let whole = stored_len(&header) == stored.len() && header[..4] == crc32fast::hash(&stored[4..]).to_le_bytes();
    whole.then_some(()).ok_or(Malformed)
}

/// The content of a block that has passed [`check`].
pub fn unpack(stored: Bytes) -> Result<Bytes, Malformed> {
    let (len, mut reader) = (raw_len(&stored)?, Reader(&stored));
    reader.take(HEADER_BYTES - 1)?;
    let raw = match reader.byte()? {
        _ if len > MAX_RAW_BYTES => return Err(Malformed),
        0 => stored.slice(HEADER_BYTES..),
        1 => lz4::block::decompress(reader.0, Some(len as i32)).map_err(|_| Malformed)?.into(),
        // Another core may have had the new memory last. Against that, zstd's scattered writes take half as long
        // again as they do here, followed by one copy.
        2 if len <= KEEP_BYTES / 8 => BODY.with_borrow_mut(|buffer| {
            buffer.resize(buffer.len().max(len), 0);
            let written = DECOMPRESSOR.with_borrow_mut(|zstd| zstd.decompress_to_buffer(reader.0, &mut buffer[..len]));
            written.map(|written| Bytes::copy_from_slice(&buffer[..written])).map_err(|_| Malformed)
        })?,
        2 => {
            let mut raw = Vec::with_capacity(len);
            DECOMPRESSOR
                .with_borrow_mut(|zstd| zstd.decompress_to_buffer(reader.0, &mut raw))
                .map_err(|_| Malformed)?;
            raw.into()
        }
        _ => return Err(Malformed),
    };
    (raw.len() == len).then_some(raw).ok_or(Malformed)
}

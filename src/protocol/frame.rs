//! The size and the header in front of each request and reply.

use bytes::Bytes;

use super::{
    Malformed, Reader, Request, Wire, Writer, decode, messages::ApiVersionsRequest, structs,
};
use crate::error::{Error, ErrorKind, Result};

structs! {
    RequestHeader {
        api_key: i16,
        version: i16,
        correlation_id: i32,
        client_id: Option<String>,
    }
}

/// A whole request, as the segments of one vectored write.
pub(crate) fn request<R: Request>(
    body: &R,
    version: i16,
    correlation_id: i32,
    client_id: &str,
) -> Result<Vec<Bytes>> {
    // The client id keeps its old encoding in every version, so that any broker can read it.
    let mut writer = Writer::new(version, false);
    RequestHeader {
        api_key: R::API_KEY,
        version,
        correlation_id,
        client_id: Some(client_id.into()),
    }
    .write(&mut writer);
    writer.flexible = version >= R::FLEXIBLE_FROM;
    writer.put_tagged(&[]);
    body.write(&mut writer);
    sized(writer)
}

/// Decodes a reply from the bytes after its correlation id.
pub(crate) fn read_response<R: Request>(
    input: Bytes,
    version: i16,
) -> Result<R::Response, Malformed> {
    decode(
        skip_header_tags(input, response_header_has_tags::<R>(version))?,
        version,
    )
}

/// Decodes a request from the bytes after its [`RequestHeader`], which is read as not flexible.
#[cfg(feature = "testing")]
pub(crate) fn read_request<R: Request>(input: Bytes, version: i16) -> Result<R, Malformed> {
    decode(
        skip_header_tags(input, version >= R::FLEXIBLE_FROM)?,
        version,
    )
}

#[cfg(feature = "testing")]
pub(crate) fn response<R: Request>(
    body: &R::Response,
    version: i16,
    correlation_id: i32,
) -> Result<Vec<Bytes>> {
    let mut writer = Writer::new(version, response_header_has_tags::<R>(version));
    correlation_id.write(&mut writer);
    writer.put_tagged(&[]);
    writer.flexible = version >= R::FLEXIBLE_FROM;
    body.write(&mut writer);
    sized(writer)
}

/// An ApiVersions reply must be readable before any version is agreed, so its header never has
/// tagged fields (KIP-511).
fn response_header_has_tags<R: Request>(version: i16) -> bool {
    version >= R::FLEXIBLE_FROM && R::API_KEY != ApiVersionsRequest::API_KEY
}

fn skip_header_tags(input: Bytes, has_tags: bool) -> Result<Bytes, Malformed> {
    let mut reader = Reader::new(input, 0, has_tags);
    reader.get_tagged(&mut |_, _| Ok(()))?;
    Ok(reader.into_rest())
}

fn sized(writer: Writer) -> Result<Vec<Bytes>> {
    let mut segments = writer.finish()?;
    let size = i32::try_from(segments.iter().map(Bytes::len).sum::<usize>()).map_err(|_| {
        Error::new(
            ErrorKind::TooLarge,
            "a request is past the protocol's limit of 2 GiB",
        )
    })?;
    segments.insert(0, Bytes::copy_from_slice(&size.to_be_bytes()));
    Ok(segments)
}

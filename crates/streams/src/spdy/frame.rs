//! SPDY/3.1 frames, and the compression of their headers.

use std::io;
use std::sync::LazyLock;

use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::transport::CHUNK_BYTES;

/// The sender has no more to say on the stream.
pub const FIN: u8 = 1;
const CONTROL_VERSION_3: u16 = 0x8003;
const SYN_STREAM: u16 = 1;
const SYN_REPLY: u16 = 2;
const RST_STREAM: u16 = 3;
const PING: u16 = 6;
const HEADERS: u16 = 8;
const MAX_HEADER_BYTES: usize = 16 << 10;

/// The protocol's preset zlib dictionary: words that each follow their length, then plain text.
static DICTIONARY: LazyLock<Vec<u8>> = LazyLock::new(|| {
    const WORDS: &str = "options,head,post,put,delete,trace,accept,accept-charset,accept-encoding,accept-language,\
        accept-ranges,age,allow,authorization,cache-control,connection,content-base,content-encoding,\
        content-language,content-length,content-location,content-md5,content-range,content-type,date,etag,expect,\
        expires,from,host,if-match,if-modified-since,if-none-match,if-range,if-unmodified-since,last-modified,\
        location,max-forwards,pragma,proxy-authenticate,proxy-authorization,range,referer,retry-after,server,te,\
        trailer,transfer-encoding,upgrade,user-agent,vary,via,warning,www-authenticate,method,get,status,200 OK,\
        version,HTTP/1.1,url,public,set-cookie,keep-alive,origin";
    const TEXT: &str = "100101201202205206300302303304305306307402405406407408409410411412413414415416417502504505\
        203 Non-Authoritative Information204 No Content301 Moved Permanently400 Bad Request401 Unauthorized\
        403 Forbidden404 Not Found500 Internal Server Error501 Not Implemented503 Service Unavailable\
        Jan Feb Mar Apr May Jun Jul Aug Sept Oct Nov Dec 00:00:00 Mon, Tue, Wed, Thu, Fri, Sat, Sun, GMT\
        chunked,text/html,image/png,image/jpg,image/gif,application/xml,application/xhtml+xml,text/plain,\
        text/javascript,publicprivatemax-age=gzip,deflate,sdchcharset=utf-8charset=iso-8859-1,utf-,*,enq=0.";
    WORDS.split(',').flat_map(counted).chain(TEXT.bytes()).collect()
});

fn counted(text: &str) -> impl Iterator<Item = u8> {
    (text.len() as u32).to_be_bytes().into_iter().chain(text.bytes())
}

pub type Headers = Vec<(String, String)>;

/// A frame from the peer. Kubernetes uses no flow control, so its frames are among those ignored.
#[derive(Debug, PartialEq, Eq)]
pub enum Frame {
    Open { stream: u32, headers: Headers, fin: bool },
    Data { stream: u32, data: Vec<u8>, fin: bool },
    Reset(u32),
    Ping(u32),
    Ignored,
}

/// Reads frames. One zlib stream runs through the headers of them all.
pub struct Reader<R> {
    io: R,
    zlib: Decompress,
    /// The rest of a long data frame, which is handed out in pieces: its stream, its length, and whether it is the last.
    unread: Option<(u32, usize, bool)>,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub fn new(io: R) -> Self {
        Self { io, zlib: Decompress::new(true), unread: None }
    }

    pub async fn next(&mut self) -> io::Result<Frame> {
        let (first, length, fin) = match self.unread.take() {
            Some(rest) => rest,
            None => {
                let (first, second) = (self.io.read_u32().await?, self.io.read_u32().await?);
                (first, (second & 0xff_ffff) as usize, (second >> 24) as u8 & FIN != 0)
            }
        };
        let mut body = vec![0; length.min(CHUNK_BYTES)];
        self.io.read_exact(&mut body).await?;
        let left = length - body.len();
        if first >> 31 == 0 {
            self.unread = (left > 0).then_some((first, left, fin));
            return Ok(Frame::Data { stream: first, data: body, fin: fin && left == 0 });
        }
        if left > 0 {
            return Err(io::Error::other(format!("a SPDY control frame of {length} bytes is too long")));
        }
        let mut rest = &body[..];
        Ok(match first as u16 {
            SYN_STREAM => {
                let stream = take_u32(&mut rest)?;
                // The associated stream and the priority mean nothing here.
                take(&mut rest, 6)?;
                Frame::Open { stream, headers: self.headers(rest)?, fin }
            }
            SYN_REPLY | HEADERS => {
                let stream = take_u32(&mut rest)?;
                self.headers(rest)?;
                Frame::Data { stream, data: Vec::new(), fin }
            }
            RST_STREAM => Frame::Reset(take_u32(&mut rest)?),
            PING => Frame::Ping(take_u32(&mut rest)?),
            _ => Frame::Ignored,
        })
    }

    fn headers(&mut self, block: &[u8]) -> io::Result<Headers> {
        let mut plain = Vec::with_capacity(MAX_HEADER_BYTES);
        let before = self.zlib.total_in();
        if let Err(error) = self.zlib.decompress_vec(block, &mut plain, FlushDecompress::Sync) {
            if error.needs_dictionary().is_none() {
                return Err(error.into());
            }
            self.zlib.set_dictionary(&DICTIONARY)?;
            let rest = block.get((self.zlib.total_in() - before) as usize..).unwrap_or_default();
            self.zlib.decompress_vec(rest, &mut plain, FlushDecompress::Sync)?;
        }
        let mut rest = &plain[..];
        (0..take_u32(&mut rest)?).map(|_| Ok((take_text(&mut rest)?, take_text(&mut rest)?))).collect()
    }
}

fn take<'a>(rest: &mut &'a [u8], count: usize) -> io::Result<&'a [u8]> {
    rest.split_off(..count).ok_or_else(|| io::Error::other("a SPDY frame is cut short, or its headers are too long"))
}

fn take_u32(rest: &mut &[u8]) -> io::Result<u32> {
    Ok(take(rest, 4)?.iter().fold(0, |number, byte| number << 8 | u32::from(*byte)))
}

fn take_text(rest: &mut &[u8]) -> io::Result<String> {
    let length = take_u32(rest)?;
    Ok(String::from_utf8_lossy(take(rest, length as usize)?).into_owned())
}

/// Encodes the frames that have headers, which must be sent in the order in which they were made.
pub struct Encoder(Compress);

impl Encoder {
    pub fn new() -> io::Result<Self> {
        let mut zlib = Compress::new(Compression::default(), true);
        zlib.set_dictionary(&DICTIONARY)?;
        Ok(Self(zlib))
    }

    /// Accepts a stream.
    pub fn reply(&mut self, stream: u32) -> io::Result<Vec<u8>> {
        Ok(control(SYN_REPLY, &[&stream.to_be_bytes()[..], &self.headers(&[])?].concat()))
    }

    /// Opens a stream. Header names must be in lower case.
    pub fn open(&mut self, stream: u32, headers: &[(&str, &str)]) -> io::Result<Vec<u8>> {
        Ok(control(SYN_STREAM, &[&stream.to_be_bytes()[..], &[0; 6], &self.headers(headers)?].concat()))
    }

    fn headers(&mut self, headers: &[(&str, &str)]) -> io::Result<Vec<u8>> {
        let pairs = headers.iter().flat_map(|(name, value)| counted(name).chain(counted(value)));
        let plain: Vec<_> = (headers.len() as u32).to_be_bytes().into_iter().chain(pairs).collect();
        let mut block = Vec::with_capacity(plain.len() + 64);
        self.0.compress_vec(&plain, &mut block, FlushCompress::Sync)?;
        Ok(block)
    }
}

pub fn data(stream: u32, flags: u8, data: &[u8]) -> Vec<u8> {
    [&stream.to_be_bytes(), &(u32::from(flags) << 24 | data.len() as u32).to_be_bytes(), data].concat()
}

pub fn ping(id: u32) -> Vec<u8> {
    control(PING, &id.to_be_bytes())
}

fn control(kind: u16, body: &[u8]) -> Vec<u8> {
    data(u32::from(CONTROL_VERSION_3) << 16 | u32::from(kind), 0, body)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_dictionary_has_the_checksum_that_peers_ask_for() {
        assert_eq!(Compress::new(Compression::default(), true).set_dictionary(&DICTIONARY).unwrap(), 0xe3c6_a7c2);
    }

    #[tokio::test]
    async fn a_long_frame_comes_in_pieces_and_ends_with_the_last() {
        let bytes = data(3, FIN, &[7; CHUNK_BYTES + 1]);
        let mut reader = Reader::new(&bytes[..]);
        assert!(reader.next().await.unwrap() == Frame::Data { stream: 3, data: vec![7; CHUNK_BYTES], fin: false });
        assert_eq!(reader.next().await.unwrap(), Frame::Data { stream: 3, data: vec![7], fin: true });
    }

    #[tokio::test]
    async fn a_damaged_frame_is_an_error() {
        let mut encoder = Encoder::new().unwrap();
        let oversized = encoder.open(1, &[("name", &"x".repeat(MAX_HEADER_BYTES))]).unwrap();
        for bytes in [control(SYN_STREAM, &[0; 3]), control(SYN_STREAM, &[7; 30]), control(PING, &[]), oversized] {
            assert!(Reader::new(&bytes[..]).next().await.is_err());
        }
    }
}

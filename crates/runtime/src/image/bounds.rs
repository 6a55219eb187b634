//! Undoes compression, and stops a stream that grows out of all proportion to its size.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read};
use std::rc::Rc;

/// Any stream may grow to this, so that one with a few empty database files is not taken for a bomb.
const FREE_BYTES: u64 = 512 << 20;
/// Programs and text shrink about fourfold, and zeros a thousandfold or more.
const MAX_RATIO: u64 = 200;

/// How much a stream may grow to. It goes by what has really been read, since a manifest can claim any size.
#[derive(Clone, Default)]
pub struct Allowance {
    compressed_bytes: Rc<Cell<u64>>,
}

impl Allowance {
    pub fn check(&self, bytes: u64) -> io::Result<()> {
        if bytes > FREE_BYTES.saturating_add(self.compressed_bytes.get().saturating_mul(MAX_RATIO)) {
            return Err(io::Error::other(format!(
                "it unpacks to more than {} MiB plus {MAX_RATIO} times its size, as a decompression bomb does",
                FREE_BYTES >> 20
            )));
        }
        Ok(())
    }

    /// Undoes gzip or zstd compression. Media types are often wrong, so the content decides.
    pub fn decompress<'a>(&self, mut source: impl Read + 'a) -> io::Result<impl Read + 'a> {
        let mut magic = Vec::new();
        source.by_ref().take(4).read_to_end(&mut magic)?;
        let compressed = self.compressed_bytes.clone();
        let whole = Counted::new(io::Cursor::new(magic.clone()).chain(source), move |bytes| {
            compressed.set(bytes);
            Ok(())
        });
        let whole: Box<dyn BufRead> = Box::new(BufReader::with_capacity(1 << 17, whole));
        let plain: Box<dyn Read> = match magic[..] {
            [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Box::new(zstd::Decoder::with_buffer(whole)?),
            _ => Box::new(whole),
        };
        let allowance = self.clone();
        Ok(Counted::new(plain, move |bytes| allowance.check(bytes)))
    }
}

/// Tells `observe` the total after each read.
struct Counted<R, F> {
    source: R,
    bytes: u64,
    observe: F,
}

impl<R, F: Fn(u64) -> io::Result<()>> Counted<R, F> {
    fn new(source: R, observe: F) -> Self {
        Self { source, bytes: 0, observe }
    }
}

impl<R: Read, F: Fn(u64) -> io::Result<()>> Read for Counted<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.bytes += count as u64;
        (self.observe)(self.bytes).map(|()| count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zeros_pass_until_they_are_a_bomb() {
        let frame = zstd::encode_all(&vec![0; 16 << 20][..], 1).unwrap();
        let grow = |frames| io::copy(&mut Allowance::default().decompress(&frame.repeat(frames)[..])?, &mut io::sink());
        assert_eq!(grow(4).unwrap(), 64 << 20);
        assert!(grow(64).unwrap_err().to_string().contains("decompression bomb"));
    }
}

//! As much of the D-Bus message format as calls with plain arguments need. Each value is aligned to its size.

/// The order of bytes, the kind, flags, the version, the body's length, a serial number and the fields' length.
const FIXED_BYTES: usize = 16;

const PATH: u8 = 1;
const INTERFACE: u8 = 2;
const MEMBER: u8 = 3;
const REPLY_SERIAL: u8 = 5;
const DESTINATION: u8 = 6;
const SIGNATURE: u8 = 8;

/// Where a call goes.
#[derive(Clone, Copy)]
pub struct Object {
    pub service: &'static str,
    pub path: &'static str,
    pub interface: &'static str,
}

pub enum Argument<'a> {
    Text(&'a str),
    Int(i32),
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Reply,
    Error,
    /// A signal to whoever subscribed. The bus has checked its sender, as it does not for one addressed to us.
    Broadcast,
    #[default]
    Other,
}

#[derive(Debug, Default)]
pub struct Message {
    pub kind: Kind,
    pub reply_to: u32,
    pub member: String,
    big_endian: bool,
    body: Vec<u8>,
}

impl Message {
    pub fn text(&self) -> Option<&str> {
        self.body().text(4)
    }

    pub fn boolean(&self) -> Option<bool> {
        self.body().number(4).map(|number| number != 0)
    }

    pub fn variant_u64(&self) -> Option<u64> {
        let mut body = self.body();
        (body.text(1)? == "t").then(|| body.number(8))?
    }

    fn body(&self) -> Reader<'_> {
        Reader { bytes: &self.body, at: 0, big_endian: self.big_endian }
    }
}

pub fn call(serial: u32, object: Object, member: &str, arguments: &[Argument]) -> Vec<u8> {
    let (mut body, mut signature) = (Vec::new(), String::new());
    for argument in arguments {
        signature.push(if matches!(argument, Argument::Text(_)) { 's' } else { 'i' });
        match argument {
            Argument::Text(text) => put_text(&mut body, text, 4),
            Argument::Int(number) => put_number(&mut body, number.cast_unsigned().into(), 4),
        }
    }
    let mut fields = Vec::new();
    let named = [(PATH, b'o', object.path), (INTERFACE, b's', object.interface), (MEMBER, b's', member)];
    for (code, kind, text) in
        named.into_iter().chain([(DESTINATION, b's', object.service), (SIGNATURE, b'g', &signature)])
    {
        align(&mut fields, 8);
        fields.extend([code, 1, kind, 0]);
        put_text(&mut fields, text, if kind == b'g' { 1 } else { 4 });
    }
    let mut message = vec![b'l', 1, 0, 1];
    for number in [body.len() as u64, serial.into(), fields.len() as u64] {
        put_number(&mut message, number, 4);
    }
    align(&mut fields, 8);
    [message, fields, body].concat()
}

fn align(bytes: &mut Vec<u8>, size: usize) {
    bytes.resize(bytes.len().next_multiple_of(size), 0);
}

fn put_number(bytes: &mut Vec<u8>, number: u64, size: usize) {
    align(bytes, size);
    bytes.extend(&number.to_le_bytes()[..size]);
}

fn put_text(bytes: &mut Vec<u8>, text: &str, length_size: usize) {
    put_number(bytes, text.len() as u64, length_size);
    bytes.extend(text.bytes().chain([0]));
}

/// The length of the message that `bytes` start with, once enough of it is there to tell.
pub fn length(bytes: &[u8]) -> Option<usize> {
    let (fields_end, body) = extents(bytes)?;
    fields_end.checked_next_multiple_of(8)?.checked_add(body)
}

/// Where the header's fields end, and the length of the body.
fn extents(bytes: &[u8]) -> Option<(usize, usize)> {
    let mut fixed = Reader { bytes, at: 4, big_endian: *bytes.first()? == b'B' };
    let [body, _serial, fields] = [(); 3].map(|()| usize::try_from(fixed.number(4)?).ok());
    Some((FIXED_BYTES.checked_add(fields?)?, body?))
}

/// Reads one whole message.
pub fn parse(bytes: &[u8]) -> Option<Message> {
    let ((fields_end, _), big_endian) = (extents(bytes)?, bytes[0] == b'B');
    let body = bytes.get(fields_end.checked_next_multiple_of(8)?..)?.to_vec();
    let (mut message, mut addressed) = (Message { big_endian, body, ..Message::default() }, false);
    let mut fields = Reader { bytes, at: FIXED_BYTES, big_endian };
    while fields.at < fields_end {
        fields.at = fields.at.next_multiple_of(8);
        let code = fields.number(1)? as u8;
        addressed |= code == DESTINATION;
        match (code, fields.text(1)?) {
            (MEMBER, "s") => message.member = fields.text(4)?.to_owned(),
            (REPLY_SERIAL, "u") => message.reply_to = fields.number(4)? as u32,
            (_, "s" | "o") => _ = fields.text(4)?,
            (_, "g") => _ = fields.text(1)?,
            (_, "u") => _ = fields.number(4)?,
            _ => return None,
        }
    }
    message.kind = match bytes[1] {
        2 => Kind::Reply,
        3 => Kind::Error,
        4 if !addressed => Kind::Broadcast,
        _ => Kind::Other,
    };
    Some(message)
}

struct Reader<'a> {
    bytes: &'a [u8],
    at: usize,
    big_endian: bool,
}

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        let taken = self.bytes.get(self.at..)?.get(..count)?;
        self.at += count;
        Some(taken)
    }

    fn number(&mut self, size: usize) -> Option<u64> {
        self.at = self.at.next_multiple_of(size);
        let (digits, append) = (self.take(size)?.iter(), |number: u64, byte: &u8| number << 8 | u64::from(*byte));
        Some(if self.big_endian { digits.fold(0, append) } else { digits.rev().fold(0, append) })
    }

    fn text(&mut self, length_size: usize) -> Option<&'a str> {
        let length = usize::try_from(self.number(length_size)?).ok()?;
        let text = str::from_utf8(self.take(length)?).ok()?;
        self.take(1).map(|_| text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_counts_only_if_it_was_broadcast() {
        let broadcast = b"B\x04\0\x01\0\0\0\x04\0\0\0\x09\0\0\0\x0b\x03\x01s\0\0\0\0\x02Go\0\0\0\0\0\0\0\0\0\x01";
        let signal = parse(broadcast).unwrap();
        assert_eq!((signal.kind, &*signal.member, signal.boolean()), (Kind::Broadcast, "Go", Some(true)));

        let mut addressed = call(1, Object { service: ":1.7", path: "/", interface: "a.b" }, "Go", &[Argument::Int(1)]);
        addressed[1] = 4;
        assert_eq!((length(&addressed), parse(&addressed).unwrap().kind), (Some(addressed.len()), Kind::Other));
        for cut in 0..addressed.len() - 4 {
            assert!(parse(&addressed[..cut]).is_none(), "{cut}");
        }
    }
}

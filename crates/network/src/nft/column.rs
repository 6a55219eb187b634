//! The types of a set's columns. The kernel only stores them, for `nft` to print the set in a form that it can load.
//!
//! That matters: an administrator who saves `nft list ruleset` would otherwise have no firewall after the next boot.

/// One field of a key or of a value. Each is padded to four bytes.
#[derive(Clone, Copy)]
pub enum Column {
    Address = 7,
    Protocol = 12,
    Port = 13,
    Number = 4,
}

/// The number by which `nft` knows a concatenation of types.
pub fn type_code(columns: &[Column]) -> u32 {
    columns.iter().fold(0, |code, column| code << 6 | *column as u32)
}

/// User data for a `typeof` declaration, the only kind that can name a plain number.
pub fn describe_map(key: &[Column], data: &[Column]) -> Vec<u8> {
    const KEY: u8 = 3;
    const DATA: u8 = 4;
    [item(KEY, &concatenation(key)), item(DATA, &concatenation(data))].concat()
}

fn concatenation(columns: &[Column]) -> Vec<u8> {
    const CONCATENATION: u32 = 13;
    let parts = columns.iter().map(|column| {
        let (kind, arguments): (u32, &[u32]) = match column {
            Column::Address => (7, &[12, 12]),  // ip daddr
            Column::Protocol => (9, &[16]),     // meta l4proto
            Column::Port => (7, &[11, 2]),      // th dport
            Column::Number => (23, &[1, 1, 0]), // numgen random mod 1
        };
        expression(kind, arguments.iter().map(|argument| argument.to_ne_bytes().to_vec()))
    });
    expression(CONCATENATION, parts)
}

fn expression(kind: u32, arguments: impl Iterator<Item = Vec<u8>>) -> Vec<u8> {
    let arguments: Vec<_> = arguments.zip(0..).flat_map(|(argument, position)| item(position, &argument)).collect();
    [item(0, &kind.to_ne_bytes()), item(1, &arguments)].concat()
}

/// One entry of user data: a tag, a length and the value.
pub fn item(tag: u8, value: &[u8]) -> Vec<u8> {
    [&[tag, value.len() as u8], value].concat()
}

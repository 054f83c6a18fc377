//! The messages that the proxy makes itself. Each function appends to `out`.

pub const STATEMENT: u8 = b'S';

pub fn frame(out: &mut Vec<u8>, tag: u8, body: impl FnOnce(&mut Vec<u8>)) {
    out.push(tag);
    untagged(out, body);
}

/// A length and a body: the form of the first packet on a connection.
pub fn untagged(out: &mut Vec<u8>, body: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend_from_slice(&[0; 4]);
    body(out);
    let len = (out.len() - start) as u32;
    out[start..start + 4].copy_from_slice(&len.to_be_bytes());
}

pub fn text(out: &mut Vec<u8>, text: &[u8]) {
    out.extend_from_slice(text);
    out.push(0);
}

pub fn query(out: &mut Vec<u8>, sql: &str) {
    frame(out, b'Q', |out| text(out, sql.as_bytes()));
}

/// `definition` is the rest of a Parse: the SQL and the parameters' types.
pub fn parse(out: &mut Vec<u8>, name: &[u8], definition: &[u8]) {
    frame(out, b'P', |out| {
        text(out, name);
        out.extend_from_slice(definition);
    });
}

/// The definition of a statement whose parameters' types are left to Postgres.
pub fn definition(sql: &str) -> Vec<u8> {
    [sql.as_bytes(), b"\0\0\0"].concat()
}

/// Binds one binary parameter to the unnamed statement, and executes that.
pub fn call(out: &mut Vec<u8>, parameter: &[u8]) {
    frame(out, b'B', |out| {
        out.extend_from_slice(&[0, 0, 0, 1, 0, 1, 0, 1]);
        out.extend((parameter.len() as u32).to_be_bytes());
        out.extend_from_slice(parameter);
        out.extend_from_slice(&[0, 0]);
    });
    frame(out, b'E', |out| out.extend_from_slice(&[0; 5]));
}

pub fn describe(out: &mut Vec<u8>, statement: &[u8]) {
    about_statement(out, b'D', statement);
}

pub fn close(out: &mut Vec<u8>, statement: &[u8]) {
    about_statement(out, b'C', statement);
}

pub const SYNC: &[u8] = b"S\0\0\0\x04";
pub const FLUSH: &[u8] = b"H\0\0\0\x04";
pub const TERMINATE: &[u8] = b"X\0\0\0\x04";

pub fn authentication(out: &mut Vec<u8>, code: i32, data: &[u8]) {
    frame(out, b'R', |out| {
        out.extend(code.to_be_bytes());
        out.extend_from_slice(data);
    });
}

pub fn parameter_status(out: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    frame(out, b'S', |out| {
        text(out, name);
        text(out, value);
    });
}

pub fn ready(status: u8) -> [u8; 6] {
    [b'Z', 0, 0, 0, 5, status]
}

fn about_statement(out: &mut Vec<u8>, tag: u8, statement: &[u8]) {
    frame(out, tag, |out| {
        out.push(STATEMENT);
        text(out, statement);
    });
}

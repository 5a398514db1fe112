//! Varints and length-prefixed bytes, for the per-row formats where every byte and copy counts.
//! Reading never panics: bytes that end early or make no sense give [`Malformed`].

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a stored record is cut short or malformed")]
pub struct Malformed;

#[inline]
pub fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

#[inline]
pub fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put_varint(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}

/// The bytes that are still unread.
#[derive(Clone, Copy, Debug)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn take(&mut self, count: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..count).ok_or(Malformed)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (head, rest) = self.0.split_first_chunk().ok_or(Malformed)?;
        self.0 = rest;
        Ok(*head)
    }

    #[inline]
    pub fn byte(&mut self) -> Result<u8, Malformed> {
        self.array().map(|[byte]| byte)
    }

    #[inline]
    pub fn varint(&mut self) -> Result<u64, Malformed> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(Malformed)
    }

    #[inline(always)]
    pub fn bytes(&mut self) -> Result<&'a [u8], Malformed> {
        let count = match self.0 {
            [short @ ..0x80, rest @ ..] => {
                self.0 = rest;
                usize::from(*short)
            }
            _ => usize::try_from(self.varint()?).map_err(|_| Malformed)?,
        };
        self.take(count)
    }

    #[inline]
    pub fn str(&mut self) -> Result<&'a str, Malformed> {
        let bytes = self.bytes()?;
        // Names and ids are short, and the full check would take a twentieth of a download's time.
        // SAFETY: ASCII is UTF-8.
        if bytes.is_ascii() {
            Ok(unsafe { str::from_utf8_unchecked(bytes) })
        } else {
            str::from_utf8(bytes).map_err(|_| Malformed)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_back_what_was_put_and_refuses_every_shorter_prefix() {
        let mut out = Vec::new();
        put_varint(&mut out, u64::MAX);
        put_bytes(&mut out, "Zoë".as_bytes());
        let read = |bytes| {
            let mut reader = Reader(bytes);
            Ok((reader.varint()?, reader.str()?))
        };
        assert_eq!(read(&out), Ok((u64::MAX, "Zoë")));
        for cut in 0..out.len() {
            assert_eq!(read(&out[..cut]), Err(Malformed));
        }
    }
}

//! Python's pickle format, read as plain data: a call in the file is recorded, never made.
//!
//! Objects refer to each other by index, so neither sharing nor nesting costs more than the bytes that spell it.
//! candle's reader copies an object at each reference, which lets a file of a few hundred bytes fill all memory.

use std::collections::HashMap;
use std::io::{self, BufRead, Read};

/// The optimizer of a model of a thousand layers takes under a million.
const MAX_INSTRUCTIONS: usize = 1 << 21;

type Id = usize;

enum Kind {
    Int(i64),
    Float(f64),
    Text(String),
    /// A class or function, as `module.name`.
    Name(String),
    /// Also what an instance is made by. `state` is what it is then given.
    Call {
        callee: Id,
        arguments: Id,
        state: Option<Id>,
    },
    /// A tuple, list, set or dictionary.
    Collection,
    /// None, bytes, or an integer of more than 64 bits.
    Opaque,
}

struct Node {
    kind: Kind,
    /// A dictionary's keys and values alternate.
    items: Vec<Id>,
}

pub struct Pickle {
    nodes: Vec<Node>,
    root: Id,
}

impl Pickle {
    /// Reads one pickle off the front of `input`.
    pub fn read(input: &mut &[u8]) -> io::Result<Self> {
        let mut machine = Machine { input, nodes: Vec::new(), stack: Vec::new(), marks: Vec::new(), memo: [].into() };
        for _ in 0..MAX_INSTRUCTIONS {
            match machine.array()? {
                [b'.'] => return Ok(Self { root: machine.pop()?, nodes: machine.nodes }),
                [opcode] => machine.execute(opcode)?,
            }
        }
        Err(io::Error::other(format!("its pickle has more than {MAX_INSTRUCTIONS} instructions")))
    }

    pub fn root(&self) -> Object<'_> {
        Object { nodes: &self.nodes, id: self.root }
    }

    pub fn objects(&self) -> impl Iterator<Item = Object<'_>> {
        (0..self.nodes.len()).map(|id| Object { nodes: &self.nodes, id })
    }
}

#[derive(Clone, Copy)]
pub struct Object<'a> {
    nodes: &'a [Node],
    id: Id,
}

impl<'a> Object<'a> {
    fn kind(self) -> &'a Kind {
        &self.nodes[self.id].kind
    }

    pub fn size(self) -> Option<usize> {
        if let Kind::Int(value) = self.kind() { usize::try_from(*value).ok() } else { None }
    }

    /// False and true are 0 and 1.
    pub fn number(self) -> Option<f64> {
        match self.kind() {
            Kind::Int(value) => Some(*value as f64),
            Kind::Float(value) => Some(*value),
            _ => None,
        }
    }

    pub fn text(self) -> Option<&'a str> {
        if let Kind::Text(text) | Kind::Name(text) = self.kind() { Some(text) } else { None }
    }

    /// The callee's name, and the arguments.
    pub fn call(self) -> Option<(&'a str, Self)> {
        let &Kind::Call { callee, arguments, .. } = self.kind() else { return None };
        Some((Self { id: callee, ..self }.text()?, Self { id: arguments, ..self }))
    }

    /// An instance's attributes.
    pub fn state(self) -> Option<Self> {
        if let &Kind::Call { state, .. } = self.kind() { Some(Self { id: state?, ..self }) } else { None }
    }

    pub fn items(self) -> impl ExactSizeIterator<Item = Self> {
        self.nodes[self.id].items.iter().map(move |&id| Self { id, ..self })
    }

    pub fn item(self, index: usize) -> Option<Self> {
        Some(Self { id: *self.nodes[self.id].items.get(index)?, ..self })
    }

    pub fn entries(self) -> impl Iterator<Item = (Self, Self)> {
        self.items().step_by(2).zip(self.items().skip(1).step_by(2))
    }

    pub fn get(self, key: &str) -> Option<Self> {
        self.entries().find(|(name, _)| name.text() == Some(key)).map(|(_, value)| value)
    }
}

struct Machine<'a, 'input> {
    input: &'a mut &'input [u8],
    nodes: Vec<Node>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

pub fn malformed() -> io::Error {
    io::Error::other("it is cut short, or was not written by torch.save")
}

impl<'input> Machine<'_, 'input> {
    /// The opcodes that Python's pickler writes in protocols 2 to 4, under their names in `pickletools`.
    fn execute(&mut self, opcode: u8) -> io::Result<()> {
        let (kind, items) = match opcode {
            // PROTO, FRAME
            0x80 => return self.take(1).map(drop),
            0x95 => return self.take(8).map(drop),
            // BINPERSID: the id stands for its object.
            b'Q' => return Ok(()),
            // MARK
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            // BINPUT, LONG_BINPUT, MEMOIZE
            b'q' => return self.unsigned(1).and_then(|key| self.remember(key)),
            b'r' => return self.unsigned(4).and_then(|key| self.remember(key)),
            0x94 => return self.remember(self.memo.len()),
            // BINGET, LONG_BINGET
            b'h' => return self.unsigned(1).and_then(|key| self.recall(key)),
            b'j' => return self.unsigned(4).and_then(|key| self.recall(key)),
            // APPEND, SETITEM; APPENDS, SETITEMS, ADDITEMS
            b'a' => return self.last(1).and_then(|items| self.extend(items)),
            b's' => return self.last(2).and_then(|items| self.extend(items)),
            b'e' | b'u' | 0x90 => return self.marked().and_then(|items| self.extend(items)),
            // BUILD
            b'b' => {
                let given = self.pop()?;
                if let Kind::Call { state, .. } = &mut self.top()?.kind {
                    *state = Some(given);
                }
                return Ok(());
            }
            // EMPTY_TUPLE, EMPTY_LIST, EMPTY_DICT, EMPTY_SET; TUPLE1 to TUPLE3; TUPLE, FROZENSET
            b')' | b']' | b'}' | 0x8f => (Kind::Collection, Vec::new()),
            0x85..=0x87 => (Kind::Collection, self.last(usize::from(opcode - 0x84))?),
            b't' | 0x91 => (Kind::Collection, self.marked()?),
            _ => (self.leaf(opcode)?, Vec::new()),
        };
        self.stack.push(self.nodes.len());
        self.nodes.push(Node { kind, items });
        Ok(())
    }

    fn leaf(&mut self, opcode: u8) -> io::Result<Kind> {
        Ok(match opcode {
            // NONE; SHORT_BINBYTES, BINBYTES
            b'N' => Kind::Opaque,
            b'C' => self.counted(1).map(|_| Kind::Opaque)?,
            b'B' => self.counted(4).map(|_| Kind::Opaque)?,
            // NEWTRUE, NEWFALSE, BININT1, BININT2, BININT, LONG1, BINFLOAT
            0x88 | 0x89 => Kind::Int((opcode == 0x88).into()),
            b'K' => Kind::Int(self.unsigned(1)? as i64),
            b'M' => Kind::Int(self.unsigned(2)? as i64),
            b'J' => Kind::Int(i32::from_le_bytes(self.array()?).into()),
            0x8a => match self.counted(1)? {
                bytes if bytes.len() > 8 => Kind::Opaque,
                bytes => {
                    let sign = -i64::from(bytes.last().is_some_and(|&top| top >= 0x80));
                    Kind::Int(bytes.iter().rfold(sign, |value, &byte| value << 8 | i64::from(byte)))
                }
            },
            b'G' => Kind::Float(f64::from_be_bytes(self.array()?)),
            // SHORT_BINUNICODE, SHORT_BINSTRING; BINUNICODE, BINSTRING
            0x8c | b'U' => Kind::Text(String::from_utf8_lossy(self.counted(1)?).into()),
            b'X' | b'T' => Kind::Text(String::from_utf8_lossy(self.counted(4)?).into()),
            // GLOBAL, STACK_GLOBAL
            b'c' => Kind::Name(format!("{}.{}", self.line()?, self.line()?)),
            0x93 => {
                let parts = self.last(2)?.into_iter().map(|id| Object { nodes: &self.nodes, id }.text());
                let short = parts.map(|part| part.filter(|part| part.len() <= u8::MAX.into()));
                Kind::Name(short.collect::<Option<Vec<_>>>().ok_or_else(malformed)?.join("."))
            }
            // REDUCE, NEWOBJ
            b'R' | 0x81 => Kind::Call { arguments: self.pop()?, callee: self.pop()?, state: None },
            _ => return Err(malformed()),
        })
    }

    fn take(&mut self, count: usize) -> io::Result<&'input [u8]> {
        self.input.split_off(..count).ok_or_else(malformed)
    }

    fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes).map(|()| bytes).map_err(|_| malformed())
    }

    fn unsigned(&mut self, width: usize) -> io::Result<usize> {
        Ok(self.take(width)?.iter().rfold(0, |value, &byte| value << 8 | usize::from(byte)))
    }

    /// Bytes after their count, which is `width` bytes wide.
    fn counted(&mut self, width: usize) -> io::Result<&'input [u8]> {
        self.unsigned(width).and_then(|count| self.take(count))
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.input.read_line(&mut line).map_err(|_| malformed())?;
        line.pop().map(|_| line).ok_or_else(malformed)
    }

    fn pop(&mut self) -> io::Result<Id> {
        self.stack.pop().ok_or_else(malformed)
    }

    fn top(&mut self) -> io::Result<&mut Node> {
        Ok(&mut self.nodes[*self.stack.last().ok_or_else(malformed)?])
    }

    fn last(&mut self, count: usize) -> io::Result<Vec<Id>> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or_else(malformed)?))
    }

    fn marked(&mut self) -> io::Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.last(count.ok_or_else(malformed)?)
    }

    fn extend(&mut self, items: Vec<Id>) -> io::Result<()> {
        self.top().map(|node| node.items.extend(items))
    }

    fn remember(&mut self, key: usize) -> io::Result<()> {
        self.memo.insert(key, *self.stack.last().ok_or_else(malformed)?);
        Ok(())
    }

    fn recall(&mut self, key: usize) -> io::Result<()> {
        self.stack.push(*self.memo.get(&key).ok_or_else(malformed)?);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_recorded() {
        // `{"n": -2**40, "call": builtins.print("hi")}`
        let mut bytes = &b"\x80\x02}(U\x01n\x8a\x06\0\0\0\0\0\xffU\x04callcbuiltins\nprint\nU\x02hi\x85Ru.rest"[..];
        let pickle = Pickle::read(&mut bytes).unwrap();
        assert_eq!(bytes, b"rest");
        assert_eq!(pickle.root().get("n").unwrap().number(), Some(-(2f64.powi(40))));
        let (callee, arguments) = pickle.root().get("call").unwrap().call().unwrap();
        assert_eq!((callee, arguments.item(0).unwrap().text()), ("builtins.print", Some("hi")));
    }

    #[test]
    fn sharing_and_nesting_cost_only_their_bytes() {
        // `t = (t, t)`, a hundred thousand times.
        let bytes = [&b"N"[..], &b"q\0h\0\x86".repeat(100_000), b"."].concat();
        assert_eq!(Pickle::read(&mut &bytes[..]).unwrap().nodes.len(), 100_001);
        let endless = vec![b'N'; MAX_INSTRUCTIONS + 1];
        assert!(Pickle::read(&mut &endless[..]).is_err_and(|error| error.to_string().contains("instructions")));
    }
}

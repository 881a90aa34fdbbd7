//! Reads a Python pickle as plain data. Calls are recorded, never made.

use std::collections::HashMap;
use std::io::{BufRead, Error, Read, Result};

/// The most operations in one pickle, some fifty times what gpt2-xl needs.
const MOST_OPERATIONS: usize = 1 << 20;

/// An object's place in its [`Pickle`]. Objects point to each other by place, so sharing and
/// cycles cost nothing.
pub type Id = usize;

#[derive(Debug)]
pub enum Object {
    Int(i64),
    Text(String),
    /// A class or function, without its module.
    Global(String),
    /// A tuple or list; or a dictionary's keys and values in turn.
    Items(Vec<Id>),
    /// A function and its tuple of arguments.
    Call(Id, Id),
    /// A value that no checkpoint needs.
    Other,
}

#[derive(Default)]
pub struct Pickle {
    objects: Vec<Object>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

fn malformed() -> Error {
    Error::other("its pickle is malformed")
}

impl Pickle {
    /// Reads one pickle and returns it with its outermost object.
    pub fn read(input: &mut impl BufRead) -> Result<(Self, Id)> {
        let mut pickle = Self::default();
        for _ in 0..MOST_OPERATIONS {
            match number(input, 1)? as u8 {
                b'.' => return pickle.pop().map(|root| (pickle, root)),
                opcode => pickle.apply(opcode, input)?,
            }
        }
        Err(Error::other("its pickle is too long"))
    }

    pub fn get(&self, id: Id) -> &Object {
        &self.objects[id]
    }

    /// The opcodes are those of Python's `pickletools`.
    fn apply(&mut self, opcode: u8, input: &mut impl BufRead) -> Result<()> {
        let object = match opcode {
            b'K' => Object::Int(number(input, 1)? as i64),
            b'M' => Object::Int(number(input, 2)? as i64),
            b'J' => Object::Int(i64::from(number(input, 4)? as i32)),
            0x8a => match sized(input, 1)? {
                digits if digits.len() < 8 => Object::Int(number(&mut &*digits, digits.len())? as i64),
                _ => Object::Other,
            },
            b'U' | b'C' | 0x8c => Object::Text(String::from_utf8_lossy(&sized(input, 1)?).into()),
            b'X' | b'T' | b'B' => Object::Text(String::from_utf8_lossy(&sized(input, 4)?).into()),
            b'N' | 0x88 | 0x89 => Object::Other,
            b'G' => number(input, 8).map(|_| Object::Other)?,
            b'c' => Object::Global(line(input).and_then(|_module| line(input))?),
            0x93 => {
                let (name, _module) = (self.pop()?, self.pop()?);
                let Object::Text(name) = self.get(name) else { return Err(malformed()) };
                Object::Global(name.chars().take(100).collect())
            }
            b')' | b']' | b'}' => Object::Items(Vec::new()),
            0x85..=0x87 => Object::Items(self.pop_last(usize::from(opcode - 0x84))?),
            b't' | b'l' | b'd' => Object::Items(self.pop_to_mark()?),
            b'R' | 0x81 => {
                let (arguments, function) = (self.pop()?, self.pop()?);
                match self.get(function) {
                    Object::Global(name) if name == "OrderedDict" => Object::Items(self.pairs(arguments)?),
                    _ => Object::Call(function, arguments),
                }
            }
            _ => return self.rearrange(opcode, input),
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }

    /// The operations that make no new object.
    fn rearrange(&mut self, opcode: u8, input: &mut impl BufRead) -> Result<()> {
        match opcode {
            0x80 => drop(number(input, 1)?),
            0x95 => drop(number(input, 8)?),
            b'(' => self.marks.push(self.stack.len()),
            // A persistent id stands for itself, and an object's extra state is of no use.
            b'Q' => {}
            b'b' => drop(self.pop()?),
            b'q' | b'r' | 0x94 => {
                let key = match opcode {
                    0x94 => self.memo.len() as u64,
                    _ => number(input, if opcode == b'q' { 1 } else { 4 })?,
                };
                self.memo.insert(key, *self.stack.last().ok_or_else(malformed)?);
            }
            b'h' | b'j' => {
                let key = number(input, if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or_else(malformed)?);
            }
            b'a' | b's' | b'e' | b'u' => {
                let added = match opcode {
                    b'a' => self.pop_last(1)?,
                    b's' => self.pop_last(2)?,
                    _ => self.pop_to_mark()?,
                };
                let target = *self.stack.last().ok_or_else(malformed)?;
                if let Object::Items(items) = &mut self.objects[target] {
                    items.extend(added);
                }
            }
            _ => return Err(Error::other(format!("its pickle has the unknown opcode {opcode:#04x}"))),
        }
        Ok(())
    }

    /// Python 2 passes an ordered dictionary its content as a list of pairs. They are moved, not
    /// copied, so that repeating the call cannot multiply them.
    fn pairs(&mut self, arguments: Id) -> Result<Vec<Id>> {
        let mut take = |id: Id| match &mut self.objects[id] {
            Object::Items(items) => Ok(std::mem::take(items)),
            _ => Err(malformed()),
        };
        let mut items = Vec::new();
        for list in take(arguments)? {
            for pair in take(list)? {
                items.extend(take(pair)?);
            }
        }
        Ok(items)
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().ok_or_else(malformed)
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<Id>> {
        let start = self.stack.len().checked_sub(count).ok_or_else(malformed)?;
        Ok(self.stack.split_off(start))
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>> {
        let mark = self.marks.pop().ok_or_else(malformed)?;
        self.pop_last(self.stack.len().checked_sub(mark).ok_or_else(malformed)?)
    }
}

/// A little-endian number of `size` bytes, 8 at most.
pub fn number(input: &mut impl Read, size: usize) -> Result<u64> {
    let mut bytes = [0; 8];
    input.read_exact(&mut bytes[..size])?;
    Ok(u64::from_le_bytes(bytes))
}

/// Bytes that follow their length. Memory grows with what is there, not with what is claimed.
fn sized(input: &mut impl Read, length_size: usize) -> Result<Vec<u8>> {
    let length = number(input, length_size)?;
    let mut bytes = Vec::new();
    input.take(length).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn line(input: &mut impl BufRead) -> Result<String> {
    input.lines().next().ok_or_else(malformed)?
}

//! Aligned text for people.

use std::fmt::{self, Display, Write};

use console::{Alignment, measure_text_width, pad_str};

pub struct Table {
    alignments: Vec<Alignment>,
    widths: Vec<usize>,
    rows: Vec<Vec<String>>,
}

impl Table {
    /// A heading that begins with `<` aligns its column to the left; the others hold numbers.
    pub fn new(headings: &[&str]) -> Self {
        let align =
            |heading: &&str| if heading.starts_with('<') { Alignment::Left } else { Alignment::Right };
        let mut table = Self {
            alignments: headings.iter().map(align).collect(),
            widths: vec![0; headings.len()],
            rows: Vec::new(),
        };
        table.push(headings.iter().map(|heading| heading.trim_start_matches('<').to_owned()));
        table
    }

    pub fn push(&mut self, cells: impl IntoIterator<Item = String>) {
        let cells: Vec<String> = cells.into_iter().collect();
        for (width, cell) in self.widths.iter_mut().zip(&cells) {
            *width = measure_text_width(cell).max(*width);
        }
        self.rows.push(cells);
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// Forgets the rows but keeps the widths, so that a long table can be printed in parts.
    pub fn clear(&mut self) {
        self.rows.clear();
    }
}

impl Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for row in &self.rows {
            let columns = row.iter().zip(&self.widths).zip(&self.alignments);
            let cells: Vec<_> =
                columns.map(|((cell, &width), &align)| pad_str(cell, width, align, None)).collect();
            writeln!(out, "{}", cells.join("  ").trim_end())?;
        }
        Ok(())
    }
}

/// Text with its spaces, control characters and stray bytes showing.
pub fn visible(bytes: &[u8]) -> String {
    let mut shown = String::new();
    for chunk in bytes.utf8_chunks() {
        for letter in chunk.valid().chars() {
            match letter {
                ' ' => shown.push('␣'),
                _ if letter.is_control() || letter.is_whitespace() || letter == '\\' => {
                    shown.extend(letter.escape_default())
                }
                _ => shown.push(letter),
            }
        }
        for byte in chunk.invalid() {
            write!(shown, "\\x{byte:02x}").ok();
        }
    }
    shown
}

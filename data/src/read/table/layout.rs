//! Finds a table's delimiter and header.

use super::parser;
use crate::read::KnowsColumn;

const DELIMITERS: [u8; 4] = *b",;\t|";
/// How many lines of title may stand above the header.
const TITLE_LINES: usize = 10;

pub struct Layout {
    pub delimiter: u8,
    /// Whether the header has a space after each delimiter, which then belongs to no cell.
    pub spaced: bool,
    /// From 0.
    pub header_line: usize,
    /// Whether the lines right above the header are shaped as its rows are, so that it may be a row itself.
    pub doubtful: bool,
    /// How many of the header's cells are known column names.
    known: usize,
}

impl Layout {
    /// The header is the line that best names known columns. Failing that, it is the first with two cells.
    pub fn find(head: &str, knows_column: KnowsColumn) -> Self {
        let lines = head.lines().enumerate().filter(|(_, line)| !is_blank(line)).take(TITLE_LINES + 1);
        let split = |(header_line, line): (usize, &str)| {
            let candidates = DELIMITERS.map(|delimiter| {
                let cells = parser(delimiter, line.as_bytes()).into_records().flatten().next().unwrap_or_default();
                let known = cells.iter().filter(|cell| knows_column(cell)).count();
                let filled = cells.iter().filter(|cell| !cell.trim().is_empty()).count();
                let spaced = cells.len() > 1 && cells.iter().skip(1).all(|cell| cell.starts_with(' '));
                (Self { delimiter, spaced, header_line, doubtful: false, known }, filled, cells.len())
            });
            // The last of equals wins, so a comma does.
            let best = candidates.into_iter().rev().max_by_key(|(layout, filled, all)| (layout.known, *filled, *all));
            best.map(|(layout, filled, _)| (layout, filled))
        };
        let lines: Vec<(Self, usize)> = lines.filter_map(split).collect();
        let widest = lines.iter().map(|line| line.1).max().unwrap_or_default();
        // A row of data can hold a word like "question", but then a row as wide stands above it.
        let is_first_of_its_width = |index: usize| {
            let (layout, filled) = &lines[index];
            !lines[..index].iter().any(|(other, width)| other.delimiter == layout.delimiter && width >= filled)
        };
        let find = |test: &dyn Fn(usize, usize) -> bool| (0..lines.len()).find(|&at| test(lines[at].0.known, at));
        let header = find(&|known, at| known > 1 && is_first_of_its_width(at)).or_else(|| {
            find(&|known, at| known > 1 || (known == 1 && (lines[at].1 == 1 || is_first_of_its_width(at))))
        });
        match header.or_else(|| lines.iter().position(|line| line.1 >= widest.min(2))) {
            Some(index) => {
                let (layout, width) = &lines[index];
                let is_like_a_row = |up: usize| {
                    let place = |line: &Self| (line.header_line + up, line.delimiter);
                    let wanted = (layout.header_line, layout.delimiter);
                    lines.iter().any(|(other, filled)| place(other) == wanted && filled == width)
                };
                Self { doubtful: is_like_a_row(1) && is_like_a_row(2), ..*layout }
            }
            None => Self { delimiter: b',', spaced: false, header_line: 0, doubtful: false, known: 0 },
        }
    }

    /// Whether the file is a table, whatever its name.
    pub fn is_certain(&self) -> bool {
        self.header_line == 0 && self.known > 1
    }
}

pub fn is_blank(line: &str) -> bool {
    line.bytes().all(|byte| byte.is_ascii_whitespace() || byte == b'"' || DELIMITERS.contains(&byte))
}

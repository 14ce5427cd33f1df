//! Many short texts in one allocation. A `String` for each would take several times the memory.

use std::ops::Range;

/// A stretch of a pool or an array, in half the bytes of a `Range<usize>`. The limit on the file's size makes it fit.
#[derive(Clone, Copy)]
pub struct Span {
    start: u32,
    end: u32,
}

impl Span {
    /// Adds the items to the array, and says where they are.
    pub fn append<T>(array: &mut Vec<T>, items: impl IntoIterator<Item = T>) -> Self {
        let start = array.len() as u32;
        array.extend(items);
        Self { start, end: array.len() as u32 }
    }

    pub fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

#[derive(Default)]
pub struct TextPool(String);

impl TextPool {
    pub fn add(&mut self, text: &str) -> Span {
        let start = self.0.len() as u32;
        self.0.push_str(text);
        Span { start, end: self.0.len() as u32 }
    }

    pub fn get(&self, span: Span) -> &str {
        &self.0[span.range()]
    }

    pub fn shrink_to_fit(&mut self) {
        self.0.shrink_to_fit();
    }
}

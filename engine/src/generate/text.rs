//! An answer's text, of which nothing is shown that may turn out to be the start of a stop string.

pub struct Text {
    pub whole: String,
    stops: Vec<String>,
    /// Bytes.
    shown: usize,
}

impl Text {
    pub fn new(stops: &[String]) -> Self {
        Self { whole: String::new(), stops: stops.iter().filter(|stop| !stop.is_empty()).cloned().collect(), shown: 0 }
    }

    /// True if that completes a stop string, before which the text then ends.
    pub fn push(&mut self, piece: &str) -> bool {
        self.whole.push_str(piece);
        let stop = self.stops.iter().filter_map(|stop| self.whole[self.shown..].find(stop.as_str())).min();
        stop.inspect(|at| self.whole.truncate(self.shown + at)).is_some()
    }

    /// What has become certain since the last call. Once the answer has `ended`, that is all.
    pub fn release(&mut self, ended: bool) -> &str {
        let rest = &self.whole[self.shown..];
        let may_stop = |&at: &usize| !ended && self.stops.iter().any(|stop| stop.starts_with(&rest[at..]));
        let certain = rest.char_indices().map(|(at, _)| at).find(may_stop).unwrap_or(rest.len());
        self.shown += certain;
        &rest[..certain]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_string_is_never_shown_however_it_is_cut() {
        let mut text = Text::new(&["ééb".into(), String::new(), "zz".into()]);
        let mut push = |piece| {
            let stopped = text.push(piece);
            (text.release(stopped).to_owned(), stopped)
        };
        assert_eq!(push("aé"), ("a".into(), false));
        assert_eq!(push("zé"), ("éz".into(), false));
        assert_eq!(push("éé"), ("é".into(), false));
        assert_eq!(push("b zz"), (String::new(), true));
        assert_eq!(text.whole, "aézé");
    }
}

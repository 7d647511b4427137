//! One SQL statement with its values, written so that both databases take it.

use std::borrow::Cow;
use std::fmt::{Display, Write};

pub(in crate::store) enum Value {
    Integer(Option<i64>),
    Boolean(bool),
    Text(Option<String>),
    Bytes(Option<Vec<u8>>),
}

pub(in crate::store) struct Statement {
    pub(super) sql: Cow<'static, str>,
    pub(super) values: Vec<Value>,
    pub(super) conflict: Option<String>,
    /// For a query: how much text to read of its first column before the rest of the rows is left out.
    pub(super) max_bytes: Option<usize>,
}

/// Its values are `$1`, `$2` and so on, in the order in which they are added.
pub(in crate::store) fn sql(sql: impl Into<Cow<'static, str>>) -> Statement {
    Statement { sql: sql.into(), values: Vec::new(), conflict: None, max_bytes: None }
}

impl Statement {
    pub(in crate::store) fn value(mut self, value: Value) -> Self {
        self.values.push(value);
        self
    }

    pub(in crate::store) fn text(self, text: impl ToString) -> Self {
        self.optional_text(Some(text))
    }

    pub(in crate::store) fn optional_text(self, text: Option<impl ToString>) -> Self {
        self.value(Value::Text(text.map(|text| text.to_string())))
    }

    pub(in crate::store) fn integer(self, integer: impl Into<i64>) -> Self {
        self.value(Value::Integer(Some(integer.into())))
    }

    /// Adds to the SQL, which must come from no caller. Each `?` in it stands for the value that is added next.
    pub(in crate::store) fn then(mut self, more: impl Display) -> Self {
        let next = format!("${}", self.values.len() + 1);
        let _ = write!(self.sql.to_mut(), " {}", more.to_string().replace('?', &next));
        self
    }

    /// Adds a list in brackets.
    pub(in crate::store) fn then_list(self, items: &[impl ToString]) -> Self {
        let add = |list: Self, (place, item): (usize, _)| {
            list.then(if place == 0 { "?" } else { ", ?" }).text(ToString::to_string(item))
        };
        items.iter().enumerate().fold(self.then("("), add).then(")")
    }

    /// If the statement changes no row, its whole write is undone and fails with this message.
    pub(in crate::store) fn or_conflict(self, message: impl Into<String>) -> Self {
        Self { conflict: Some(message.into()), ..self }
    }
}

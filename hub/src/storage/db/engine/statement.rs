//! One SQL statement with its values, written so that both databases take it.

use std::borrow::Cow;
use std::fmt::{Display, Write};

/// A longer list is asked for in parts, since a statement takes only so many values.
pub(crate) const MAX_LIST: usize = 500;

#[derive(Clone)]
pub(crate) enum Value {
    Integer(Option<i64>),
    Boolean(bool),
    Text(Option<String>),
    Bytes(Option<Vec<u8>>),
}

#[derive(Clone)]
pub(crate) struct Statement {
    pub(crate) sql: Cow<'static, str>,
    pub(crate) values: Vec<Value>,
    pub(crate) conflict: Option<String>,
    /// For a query: how much text to read of its first column before the rest of the rows is left out.
    pub(crate) max_bytes: Option<usize>,
}

/// Its values are `$1`, `$2` and so on, in the order in which they are added.
pub(crate) fn sql(sql: impl Into<Cow<'static, str>>) -> Statement {
    let sql = sql.into();
    let values = Vec::with_capacity(sql.matches('$').count());
    Statement { sql, values, conflict: None, max_bytes: None }
}

impl Statement {
    pub(crate) fn value(mut self, value: Value) -> Self {
        self.values.push(value);
        self
    }

    pub(crate) fn text(self, text: impl ToString) -> Self {
        self.optional_text(Some(text))
    }

    pub(crate) fn optional_text(self, text: Option<impl ToString>) -> Self {
        self.value(Value::Text(text.map(|text| text.to_string())))
    }

    pub(crate) fn integer(self, integer: impl Into<i64>) -> Self {
        self.value(Value::Integer(Some(integer.into())))
    }

    /// Adds to the SQL, which must come from no caller. Each `?` in it stands for the value that is added next.
    pub(crate) fn then(mut self, more: impl Display) -> Self {
        let next = format!("${}", self.values.len() + 1);
        let _ = write!(self.sql.to_mut(), " {}", more.to_string().replace('?', &next));
        self
    }

    /// Adds a list in brackets.
    pub(crate) fn then_list(self, items: &[impl ToString]) -> Self {
        let add = |list: Self, (place, item): (usize, _)| {
            list.then(if place == 0 { "?" } else { ", ?" }).text(ToString::to_string(item))
        };
        items.iter().enumerate().fold(self.then("("), add).then(")")
    }

    /// If the statement changes no row, its whole write is undone and fails with this message.
    pub(crate) fn or_conflict(self, message: impl Into<String>) -> Self {
        Self { conflict: Some(message.into()), ..self }
    }
}

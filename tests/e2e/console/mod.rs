//! The web console: in real Chromium, and as plain HTTP.

mod access;
mod admin;
mod browser;
mod inbox;
mod pages;
mod reviewing;
mod using;

use crate::lab::Machine;
use crate::lab::fetch::{Answer, Visitor, fetch};

fn visitor(person: &Machine) -> Visitor {
    Visitor::by_link(&person.ok(&["console"]))
}

impl Visitor {
    fn post(&self, path: &str, fields: &[(&str, &str)]) -> Answer {
        let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
        let headers = [("Cookie", self.cookie.as_str()), ("Origin", self.site.as_str())];
        fetch("POST", &format!("{}{path}", self.site), &headers, &body).unwrap()
    }

    #[track_caller]
    fn page(&self, path: &str) -> String {
        self.get(path).has(200).body
    }
}

impl Answer {
    #[track_caller]
    fn has(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{}", self.body);
        self
    }
}

/// Each piece of a page that lies between these two.
fn between<'a>(page: &'a str, start: &str, end: &str) -> Vec<&'a str> {
    page.split(start).skip(1).map(|rest| rest.split(end).next().unwrap()).collect()
}

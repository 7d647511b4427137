//! What a person typed: a query or a form, kept as text so that it can be shown again.

use super::problem::Problem;
use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use std::fmt::Display;
use std::str::FromStr;

/// The query of a GET, or the body of a POST.
#[derive(Clone, Default)]
pub(super) struct Form {
    fields: Vec<(String, String)>,
    /// Set when the form is shown again.
    pub problem: Option<Problem>,
}

impl<S: Send + Sync> FromRequest<S> for Form {
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> Result<Self, Problem> {
        if request.method().is_safe() {
            return Ok(Self::read(request.uri().query().unwrap_or_default().as_bytes()));
        }
        let body = Bytes::from_request(request, state).await.map_err(|refusal| {
            Problem::new(
                refusal.status(),
                "The form was cut short, or is larger than 2 MB. Go back and shorten it.",
            )
        })?;
        Ok(Self::read(&body))
    }
}

impl Form {
    fn read(encoded: &[u8]) -> Self {
        // Browsers send every line break as CRLF.
        let fields = form_urlencoded::parse(encoded)
            .map(|(name, value)| (name.into_owned(), value.replace("\r\n", "\n")));
        Self { fields: fields.collect(), problem: None }
    }

    /// A form that starts with these values.
    pub(super) fn of<'a>(fields: impl IntoIterator<Item = (&'a str, impl Into<String>)>) -> Self {
        let fields = fields.into_iter().map(|(name, value)| (name.to_owned(), value.into()));
        Self { fields: fields.collect(), problem: None }
    }

    /// A problem with a field that the form lacks is shown above the form.
    pub(super) fn failed(self, mut problem: Problem) -> Self {
        problem.field.take_if(|field| self.all(field).next().is_none() && !problem.is_of_form);
        Self { problem: Some(problem), ..self }
    }

    pub(super) fn status(&self) -> StatusCode {
        self.problem.as_ref().map_or(StatusCode::OK, |problem| problem.status)
    }

    pub(super) fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.fields.iter().filter(move |(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    /// As it was typed.
    pub(super) fn raw(&self, name: &str) -> &str {
        self.fields.iter().find(|(known, _)| known == name).map_or("", |(_, value)| value)
    }

    /// `None` if it is blank.
    pub(super) fn text(&self, name: &str) -> Option<&str> {
        Some(self.raw(name).trim()).filter(|text| !text.is_empty())
    }

    pub(super) fn owned(&self, name: &str) -> Option<String> {
        self.text(name).map(str::to_owned)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.text(name).is_some()
    }

    /// For a place in a list, where nonsense means the start.
    pub(super) fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.text(name)?.parse().ok()
    }

    pub(super) fn optional<T, E: Display>(
        &self,
        name: &'static str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, Problem> {
        self.text(name).map(parse).transpose().map_err(|why| Problem::in_field(name, why))
    }

    pub(super) fn required<T, E: Display>(
        &self,
        name: &'static str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<T, Problem> {
        self.optional(name, parse)?.ok_or_else(|| Problem::in_field(name, "this cannot be left empty"))
    }

    /// One item for each line that is not blank.
    pub(super) fn lines<T, E: Display>(
        &self,
        name: &'static str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Vec<T>, Problem> {
        let lines = self.raw(name).lines().map(str::trim).filter(|line| !line.is_empty());
        lines.map(parse).collect::<Result<_, _>>().map_err(|why| Problem::in_field(name, why))
    }

    /// Items with spaces or commas between them.
    pub(super) fn words<T: FromStr<Err: Display>>(&self, name: &'static str) -> Result<Vec<T>, Problem> {
        let words = self.raw(name).split([',', ' ', '\n']).filter(|word| !word.is_empty());
        words.map(str::parse).collect::<Result<_, _>>().map_err(|why| Problem::in_field(name, why))
    }

    /// A link to `path` that keeps some fields of this query, and sets others.
    pub(super) fn link(&self, path: &str, kept: &[&str], set: &[(&str, &str)]) -> String {
        let kept = kept.iter().filter(|name| set.iter().all(|(other, _)| other != *name));
        let pairs: Vec<_> = kept.map(|name| (*name, self.raw(name))).chain(set.iter().copied()).collect();
        link(path, &pairs)
    }
}

/// Pairs with an empty value are left out.
pub(super) fn link(path: &str, pairs: &[(&str, &str)]) -> String {
    let pairs = pairs.iter().filter(|(_, value)| !value.is_empty());
    match form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish() {
        query if query.is_empty() => path.to_owned(),
        query => format!("{path}?{query}"),
    }
}

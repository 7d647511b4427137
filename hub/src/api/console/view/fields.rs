//! A form's controls. Each shows what was typed, and says so if it is the one at fault.

use super::icons::Icon;
use super::{notice, sentence};
use crate::api::console::form::Form;
use maud::{Markup, html};

pub(in crate::api) struct Field<'a> {
    form: &'a Form,
    name: &'a str,
    label: &'a str,
    hint: &'a str,
    example: Option<&'a str>,
}

impl Form {
    pub(in crate::api) fn field<'a>(&'a self, name: &'a str, label: &'a str) -> Field<'a> {
        Field { form: self, name, label, hint: "", example: None }
    }

    /// A problem that is no one field's.
    pub(in crate::api) fn general_problem(&self) -> Markup {
        html! {
            @if let Some(problem) = self.problem.as_ref().filter(|problem| problem.field.is_none()) {
                (notice("bad", Icon::Alert, html! { p role="alert" { (sentence(&problem.message)) } }))
            }
        }
    }
}

impl<'a> Field<'a> {
    pub(in crate::api) fn hint(self, hint: &'a str) -> Self {
        Self { hint, ..self }
    }

    pub(in crate::api) fn example(self, example: &'a str) -> Self {
        Self { example: Some(example), ..self }
    }

    fn fault(&self) -> Option<&str> {
        let problem =
            self.form.problem.as_ref().filter(|problem| problem.field.as_deref() == Some(self.name))?;
        Some(&problem.message)
    }

    fn invalid(&self) -> Option<&str> {
        self.fault().map(|_| "true")
    }

    fn id(&self) -> String {
        format!("field-{}", self.name)
    }

    fn note_id(&self) -> String {
        format!("note-{}", self.name)
    }

    fn around(&self, control: Markup) -> Markup {
        html! {
            div.field {
                label for=(self.id()) { (self.label) }
                (control)
                div id=(self.note_id()) {
                    @if let Some(fault) = self.fault() { p.fault role="alert" { (self.label) ": " (sentence(fault)) } }
                    @else if !self.hint.is_empty() { p.hint { (sentence(self.hint)) } }
                }
            }
        }
    }

    pub(in crate::api) fn line(self) -> Markup {
        self.around(html! {
            input id=(self.id()) name=(self.name) value=(self.form.raw(self.name)) placeholder=[self.example]
                autocomplete="off" autocapitalize="off" spellcheck="false" aria-invalid=[self.invalid()]
                aria-describedby=(self.note_id()) autofocus[self.fault().is_some()];
        })
    }

    pub(in crate::api) fn lines(self, rows: u8) -> Markup {
        self.area(rows, self.form.raw(self.name))
    }

    /// The only control that never shows what was sent.
    pub(in crate::api) fn secret(self) -> Markup {
        self.area(2, "")
    }

    fn area(&self, rows: u8, value: &str) -> Markup {
        self.around(html! {
            textarea id=(self.id()) name=(self.name) rows=(rows) placeholder=[self.example] autocomplete="off"
                autocapitalize="off" spellcheck="false" aria-invalid=[self.invalid()] aria-describedby=(self.note_id())
                // A browser drops one line break here.
                autofocus[self.fault().is_some()] { "\n" (value) }
        })
    }

    /// Each option is a value and its label. The first is the default.
    pub(in crate::api) fn choice(self, options: &[(impl AsRef<str>, impl AsRef<str>)]) -> Markup {
        self.around(html! {
            select id=(self.id()) name=(self.name) aria-invalid=[self.invalid()] aria-describedby=(self.note_id())
                autofocus[self.fault().is_some()] {
                @for (value, label) in options {
                    option value=(value.as_ref()) selected[value.as_ref() == self.form.raw(self.name)] { (label.as_ref()) }
                }
            }
        })
    }

    pub(in crate::api) fn switch(self) -> Markup {
        html! {
            label.switch { input type="checkbox" name=(self.name) checked[self.form.has(self.name)]; (sentence(self.label)) }
            @if let Some(fault) = self.fault() { p.fault role="alert" { (sentence(fault)) } }
        }
    }

    /// Any number of the options. `first` is ticked until the form has been sent.
    pub(in crate::api) fn several(self, options: &[impl AsRef<str>], first: Option<&str>) -> Markup {
        let is_ticked = |option: &str| match self.form.problem {
            Some(_) => self.form.all(self.name).any(|ticked| ticked == option),
            None => first == Some(option),
        };
        self.around(html! {
            div.several id=(self.id()) role="group" aria-label=(self.label) aria-describedby=(self.note_id()) {
                @for option in options.iter().map(AsRef::as_ref) {
                    label.switch { input type="checkbox" name=(self.name) value=(option) checked[is_ticked(option)]; (option) }
                }
            }
        })
    }
}

pub(in crate::api) fn hidden(name: &str, value: &str) -> Markup {
    html! { input type="hidden" name=(name) value=(value); }
}

/// A button that opens a small form.
pub(in crate::api) fn popup(label: Markup, action: &str, is_open: bool, content: Markup) -> Markup {
    html! {
        details.popup open[is_open] {
            summary.button { (label) }
            form method="post" action=(action) { (content) }
        }
    }
}

/// For what cannot be undone. `fields` say what it is done to.
pub(in crate::api) fn confirmed(
    verb: &str,
    action: &str,
    consequence: &str,
    fields: &[(&str, &str)],
) -> Markup {
    let content = html! {
        p { (sentence(consequence)) }
        @for (name, value) in fields { (hidden(name, value)) }
        button.danger { (verb) }
    };
    popup(html! { (verb) "…" }, action, false, content)
}

pub(in crate::api) fn search(name: &str, label: &str, form: &Form) -> Markup {
    html! {
        label.search {
            (Icon::Search)
            input type="search" name=(name) value=(form.raw(name)) placeholder=(label) aria-label=(label) autocomplete="off";
        }
    }
}

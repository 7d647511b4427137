//! What `muster repo set` sets, as a form.

use crate::api::console::form::Form;
use crate::api::console::problem::Problem;
use crate::api::console::view::{chips, facts, repository};
use maud::{Markup, html};
use muster_common::base::ids::{BranchName, Name, SecretName};
use muster_common::config::settings::values;
use muster_common::network::Selector;
use muster_proto::v1::{Repository, SetRepositoryRequest, Words};
use std::str::FromStr;

/// Each with its label and its hint.
const LISTS: [(&str, &str, &str); 6] = [
    ("users", "People", "Who may run jobs on it and read them. You stay on the list."),
    ("protected", "Protected paths", "A result that changes one waits for approval. As in a `.gitignore`."),
    ("allow", "Hosts for every job", "Rules and `@groups`."),
    ("setup_allow", "Hosts for setup steps", "Rules and `@groups`."),
    ("secrets", "Secrets for every job", "Only if its submitter may use them."),
    ("setup_secrets", "Secrets for setup steps", "Only if its submitter may use them."),
];
const VALUES: [(&str, &str, &str); 3] = [
    ("base", "Target branch", "the forge's default"),
    ("upstream", "Address on a forge", "its remote's"),
    ("fork", "Fork to push to", "OWNER/NAME"),
];

pub(super) fn filled(of: &Repository) -> Form {
    Form::of([
        ("users", of.users.join("\n")),
        ("protected", of.protected.join("\n")),
        ("allow", of.allow.join("\n")),
        ("setup_allow", of.setup_allow.join("\n")),
        ("secrets", of.secrets.join("\n")),
        ("setup_secrets", of.setup_secrets.join("\n")),
        ("base", of.base().to_owned()),
        ("upstream", of.upstream.as_ref().map(|address| format!("https://{address}")).unwrap_or_default()),
        ("fork", of.fork().to_owned()),
        ("follow_up", if of.follow_up { "on" } else { "" }.to_owned()),
        ("allow_build", if of.allow_build { "on" } else { "" }.to_owned()),
    ])
}

/// For those who may not change them.
pub(super) fn summary(form: &Form) -> Markup {
    let shown =
        LISTS.into_iter().chain(VALUES).map(|(name, label, _)| (label, chips(form.raw(name).lines())));
    facts(shown.chain([(
        "Dockerfiles",
        Some(html! { @if form.has("allow_build") { "built" } @else { "not built" } }),
    )]))
}

pub(super) fn editor(of: &Repository, form: &Form) -> Markup {
    html! {
        form.body #settings method="post" action=(repository::address(&of.id)) {
            div.pair { @for (name, label, hint) in LISTS { (form.field(name, label).example("one a line").hint(hint).lines(2)) } }
            div.trio { @for (name, label, example) in VALUES { (form.field(name, label).example(example).line()) } }
            (form.field("allow_build", "Let nodes build its Dockerfiles. A build runs as root, outside any job's confinement").switch())
            (form.field("follow_up", "Start a follow-up for a review, a failed check or a conflict on any job's pull request").switch())
            div.send {
                button.primary { "Save the settings" }
                @if !of.added { span.hint { "This adds it: the hub then fetches it with its own credentials, for all of its people." } }
            }
        }
    }
}

/// It has only what differs, so that the audit log says what changed, and the forge is asked only if it must be.
pub(super) fn request(current: &Repository, form: &Form) -> Result<SetRepositoryRequest, Problem> {
    fn valid<T: FromStr<Err = muster_common::Error>>(text: &str) -> muster_common::Result<String> {
        text.parse::<T>().map(|_| text.to_owned())
    }
    let before = filled(current);
    let differs = |name: &str| form.all(name).next().is_some() && form.text(name) != before.text(name);
    let list = |name: &'static str, read: fn(&str) -> muster_common::Result<String>| {
        differs(name).then(|| form.lines(name, read).map(|words| Words { words })).transpose()
    };
    let value = |name: &str| differs(name).then(|| form.owned(name).unwrap_or_default());
    form.optional("base", valid::<BranchName>)?;
    Ok(SetRepositoryRequest {
        id: current.id.clone(),
        users: list("users", valid::<Name>)?,
        protected: list("protected", values::any_text)?,
        allow: list("allow", valid::<Selector>)?,
        setup_allow: list("setup_allow", valid::<Selector>)?,
        secrets: list("secrets", valid::<SecretName>)?,
        setup_secrets: list("setup_secrets", valid::<SecretName>)?,
        base: value("base"),
        upstream: value("upstream"),
        fork: value("fork"),
        team: None,
        follow_up: Some(form.has("follow_up")).filter(|wanted| *wanted != current.follow_up),
        allow_build: Some(form.has("allow_build")).filter(|wanted| *wanted != current.allow_build),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_was_changed_is_asked_for() {
        let current = Repository {
            users: vec!["ann".into(), "bob".into()],
            allow: vec!["@packages".into()],
            upstream: Some("git.example.com/team/app".into()),
            base: Some("main".into()),
            allow_build: true,
            ..Repository::default()
        };
        assert_eq!(request(&current, &filled(&current)).unwrap(), SetRepositoryRequest::default());
        let form =
            Form::of([("users", "ann\nbob\n"), ("allow", " "), ("secrets", "KEY\n\nOTHER"), ("base", "")]);
        let expected = SetRepositoryRequest {
            allow: Some(Words::default()),
            secrets: Some(Words { words: vec!["KEY".into(), "OTHER".into()] }),
            base: Some(String::new()),
            allow_build: Some(false),
            ..Default::default()
        };
        assert_eq!(request(&current, &form).unwrap(), expected);
    }
}

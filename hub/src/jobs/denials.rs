//! What a job was denied, and the rule that would allow it.

use muster_common::network::{Destination, Host, Rule};
use muster_proto::v1::{Contact, Egress};

/// Something that the job was denied, and that no rule has allowed since.
pub(crate) struct Denial {
    pub target: String,
    /// The narrowest rule that would allow it, if one would.
    pub rule: Option<Rule>,
}

pub(crate) fn target(Contact { host, port, method, path, .. }: &Contact) -> String {
    let method = method.as_ref().map(|method| format!("{method} ")).unwrap_or_default();
    format!("{method}{host}:{port}{}", path.as_deref().unwrap_or_default())
}

/// The job chose the host and path, so they are never read as a pattern.
fn narrowest_rule(contact: &Contact) -> Option<Rule> {
    let destination = Destination { host: Host::parse(&contact.host)?, port: contact.port.try_into().ok()? };
    let whole_host = Rule::only(&destination);
    if contact.method.is_none() {
        return Some(whole_host);
    }
    let written = target(contact);
    written.parse().ok().filter(|rule| !written.contains(['*', ',']) && whole_host.covers(rule))
}

pub(crate) fn denial(egress: &Egress, contact: &Contact) -> Option<Denial> {
    let rule = narrowest_rule(contact);
    let mut rules = egress.rules.iter().filter_map(|rule| rule.parse::<Rule>().ok());
    let is_covered = rule.as_ref().is_some_and(|wanted| rules.any(|rule| rule.covers(wanted)));
    (contact.verdict == "denied" && !is_covered).then(|| Denial { target: target(contact), rule })
}

pub(crate) fn open_denials(egress: &Egress) -> Vec<Denial> {
    egress.contacts.iter().filter_map(|contact| denial(egress, contact)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_cannot_widen_the_rule_behind_its_button() {
        let rule = |host: &str, method: Option<&str>, path: Option<&str>| {
            let (method, path) = (method.map(str::to_owned), path.map(str::to_owned));
            let contact = Contact { host: host.to_owned(), port: 443, method, path, ..Contact::default() };
            narrowest_rule(&contact).map(|rule| rule.to_string())
        };
        assert_eq!(rule("example.com", None, None).unwrap(), "example.com");
        assert_eq!(rule("example.com", Some("POST"), Some("/a")).unwrap(), "POST example.com/a");
        assert_eq!(rule("*", None, None), None);
        assert_eq!(rule("@packages", None, None), None);
        assert_eq!(rule("example.com", Some("GET"), Some("/*")), None);
        assert_eq!(rule("example.com", Some("GET,POST"), Some("/a")), None);
    }
}

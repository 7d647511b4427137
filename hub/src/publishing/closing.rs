//! Finds the issues that a commit message would close once it is merged.

/// Those of all the forges together. GitLab has the most.
const VERBS: [&str; 6] = ["clos", "fix", "resolv", "implement", "reopen", "re-open"];
const ENDINGS: [&str; 6] = ["", "e", "es", "ed", "s", "ing"];

/// `#7`, `GH-7`, `owner/name#7` or an issue's URL, in lower case. The first two become `#7`.
fn reference(word: &str) -> Option<String> {
    let word = word.trim_matches(|character: char| !character.is_alphanumeric() && !"#!".contains(character));
    let (start, _) = word
        .char_indices()
        .zip(word.chars().skip(1))
        .find(|((place, mark), next)| {
            next.is_ascii_digit()
                && ("#!".contains(*mark)
                    || ["gh-", "/issues/", "/work_items/", "/pull/", "/pulls/"]
                        .iter()
                        .any(|end| word[..*place + mark.len_utf8()].ends_with(end)))
        })?
        .0;
    let digits = word[start + 1..].chars().take_while(char::is_ascii_digit).count();
    let whole = &word[..start + 1 + digits];
    Some(whole.strip_prefix("gh-").map_or(whole.to_owned(), |number| format!("#{number}")))
}

fn words(text: &str) -> Vec<String> {
    let text = text.to_lowercase().replace(":#", ": #");
    text.split(|character: char| character.is_whitespace() || character == ',')
        .filter(|word| !word.is_empty())
        .map(str::to_owned)
        .collect()
}

pub(super) fn closed_by(message: &str) -> Vec<String> {
    let (mut closed, mut follows_verb) = (Vec::new(), false);
    for word in words(message) {
        let bare = word.trim_matches(|character: char| !character.is_alphanumeric());
        match reference(&word).filter(|_| follows_verb) {
            Some(issue) => closed.push(issue),
            None if ["issue", "issues", "and", ""].contains(&bare) => {}
            None => {
                follows_verb = VERBS
                    .iter()
                    .any(|verb| bare.strip_prefix(verb).is_some_and(|ending| ENDINGS.contains(&ending)))
            }
        }
    }
    closed
}

pub(super) fn is_named_in(prompt: &str, issue: &str) -> bool {
    let words = words(prompt);
    let number = issue.strip_prefix('#');
    let is_that = |found: String| {
        found == issue || number.is_some_and(|number| found.ends_with(&format!("/issues/{number}")))
    };
    words.iter().filter_map(|word| reference(word)).any(is_that)
        || words.windows(2).any(|pair| {
            pair[0] == "issue"
                && Some(pair[1].trim_end_matches(|character: char| !character.is_alphanumeric())) == number
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closing_word_closes_the_references_that_follow_it() {
        for (message, expected) in [
            ("Fixes #1", "#1"),
            ("Tidy up\n\nCLOSES: #12.", "#12"),
            ("(resolved GH-3)", "#3"),
            ("Closing issues #4, #5 and team/app#6", "#4 #5 team/app#6"),
            ("fix https://example.com/team/app/issues/7", "https://example.com/team/app/issues/7"),
            ("Fix the parser, see #8", ""),
            ("A prefix #9, and fixtures #10", ""),
        ] {
            assert_eq!(closed_by(message).join(" "), expected, "{message}");
        }
    }

    #[test]
    fn a_prompt_names_an_issue_only_by_its_whole_number() {
        for prompt in ["Do #12.", "Do issue 12", "See https://example.com/team/app/issues/12"] {
            assert!(is_named_in(prompt, "#12") && !is_named_in(prompt, "#1"), "{prompt}");
        }
        assert!(!is_named_in("Do #12", "other/app#12"));
    }
}

//! Moving commits between machines.
//!
//! The `git` program works on people's checkouts and on remotes, where their configuration must apply.
//! libgit2 works on everything that Muster stores, because it runs no hook and no filter.

pub mod contents;
pub mod export;
pub mod gitmodules;
pub mod lfs;
pub mod objects;
pub mod program;
pub mod refs;
pub mod transfer;
pub mod url;

/// Takes libgit2's "; class=Odb (9); code=NotFound (-3)" out of a message. It works on text, because such an error
/// may have come from another process or machine.
pub fn without_error_codes(message: &str) -> String {
    let is_code = |code: &str| {
        code.split_once(" (").is_some_and(|(name, number)| {
            name.chars().all(|letter| letter.is_ascii_alphanumeric()) && number.parse::<i64>().is_ok()
        })
    };
    ["; class=", "; code="].into_iter().fold(message.to_owned(), |message, label| {
        let mut parts = message.split(label);
        let first = parts.next().unwrap_or_default().to_owned();
        parts.fold(first, |text, part| match part.split_once(')') {
            Some((code, rest)) if is_code(code) => text + rest,
            _ => text + label + part,
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use git2::{Error, ErrorClass, ErrorCode};

    #[test]
    fn libgit2s_codes_go_and_all_else_stays() {
        for (code, class) in [
            (ErrorCode::NotFound, ErrorClass::Odb),
            (ErrorCode::GenericError, ErrorClass::Sha1),
            (ErrorCode::Locked, ErrorClass::None),
        ] {
            let error = Error::new(code, class, "no match (abc)");
            assert_ne!(error.to_string(), error.message());
            assert_eq!(
                without_error_codes(&format!("a ({error}): {error}")),
                "a (no match (abc)): no match (abc)"
            );
        }
        assert_eq!(without_error_codes("x; code=7 (see above)"), "x; code=7 (see above)");
    }
}

//! How a job names its image: by a reference, a Dockerfile or a devcontainer.

use crate::base::text::quoted;
use crate::{Error, require};

pub fn is_devcontainer(path: &str) -> bool {
    path.ends_with(".json")
}

pub fn dockerfile_in(image: &str) -> Option<&str> {
    image.strip_prefix("./")
}

/// A job's image is a reference, or a Dockerfile in its repository.
pub fn check_job_image(image: &str) -> Result<(), Error> {
    let Some(path) = dockerfile_in(image) else {
        let is_meant_as_file =
            image.starts_with(['.', '/']) || (image.ends_with("Dockerfile") && !image.contains(':'));
        require!(
            !is_meant_as_file,
            "{} is not an image; name a Dockerfile from the top of the repository, as in `./ci/agent.Dockerfile`",
            quoted(image)
        );
        return check_image(image);
    };
    require!(
        path.len() <= 512
            && !path.contains(char::is_control)
            && path.split('/').all(|part| !["", ".", ".."].contains(&part)),
        "{} is not a plain path to a file in the repository; one looks like `./ci/agent.Dockerfile`",
        quoted(image)
    );
    Ok(())
}

/// The reference goes into the path of a request to the engine, so it must not be able to name another path.
pub fn check_image(image: &str) -> Result<(), Error> {
    require!(
        image.len() <= 512
            && image.split('/').all(|part| part.starts_with(|first: char| first.is_ascii_alphanumeric()))
            && image
                .chars()
                .all(|character| character.is_ascii_alphanumeric() || "._-/:@".contains(character)),
        "{} is not an image reference; one looks like `debian:12` or `example.com/team/tools:1.4`",
        quoted(image)
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_reference_cannot_name_another_engine_path() {
        for good in ["debian", "example.com:5000/a/b_c:1.2", "a@sha256:00ff"] {
            assert_eq!(check_image(good), Ok(()));
        }
        for bad in ["", "../containers/x", "a/../b", "a?b", "a b", "-a", "a//b"] {
            assert!(check_image(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_dockerfile_is_named_from_the_top_and_stays_inside() {
        for good in ["./Dockerfile", "./.devcontainer/my tools.Dockerfile", "debian:12"] {
            assert_eq!(check_job_image(good), Ok(()));
        }
        for bad in [
            "./",
            "./ci/",
            "./../x",
            "./a/../b",
            ".//etc/x",
            "../x",
            "/x",
            ".",
            "Dockerfile",
            "ci/Dockerfile",
        ] {
            assert!(
                check_job_image(bad).unwrap_err().to_string().contains("`./ci/agent.Dockerfile`"),
                "{bad}"
            );
        }
    }
}

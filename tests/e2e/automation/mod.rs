//! What the hub does by itself.

/// Runs a scenario on a real Gitea, and on the stand-ins for GitHub and GitLab. The attributes are for the stand-ins.
macro_rules! on_each_forge {
    ($scenario:ident $(, #[$gitea:meta])? $(; #[$others:meta])?) => {
        mod $scenario {
            use crate::automation::night::Night;
            use crate::fakes::stand_ins::Flavour;

            #[test]
            $(#[$gitea])?
            fn gitea() {
                super::$scenario(need!(Night::on_gitea()));
            }

            #[test]
            $(#[$others])?
            fn github() {
                super::$scenario(need!(Night::on(Flavour::Github)).0);
            }

            #[test]
            $(#[$others])?
            fn gitlab() {
                super::$scenario(need!(Night::on(Flavour::Gitlab)).0);
            }
        }
    };
}

mod campaigns;
mod github_app;
mod night;
mod pull_requests;
pub(crate) mod schedules;
mod triggers;
pub(crate) mod webhooks;

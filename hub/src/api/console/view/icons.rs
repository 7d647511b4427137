//! Icons, each one stroked path on a square of 16.

use maud::{Markup, Render, html};

#[derive(Clone, Copy)]
pub(in crate::api) enum Icon {
    Alert,
    Branch,
    Chart,
    Check,
    Clock,
    Columns,
    Container,
    Copy,
    Cross,
    Download,
    Exit,
    File,
    Globe,
    Hub,
    Info,
    Key,
    List,
    Logo,
    Minus,
    Node,
    Overview,
    Pause,
    People,
    Plus,
    Repository,
    Retry,
    Running,
    Scroll,
    Search,
    Send,
    Shield,
    Spark,
    Terminal,
    Theme,
    Unlocked,
}

impl Icon {
    fn path(self) -> &'static str {
        match self {
            Self::Alert => "M8 2.2 14.3 13.3H1.7zM8 6.5v3M8 11.4v.1",
            Self::Branch => {
                "M4.5 2v8M4.5 10a1.9 1.9 0 1 0 .01 0M11.5 2.2a1.9 1.9 0 1 0 .01 0M11.5 6c0 3-2 5-5 5.7"
            }
            Self::Chart => "M2.5 13.5h11M4.5 11V8M8 11V3M11.5 11V6",
            Self::Check => "M3.2 8.6l3.2 3.1 6.4-7.2",
            Self::Clock => "M8 2a6 6 0 1 0 .01 0M8 4.8V8l2.2 1.4",
            Self::Columns => "M2 3h12v10H2zM8 3v10",
            Self::Container => "M8 1.8l5.5 3v6.4l-5.5 3-5.5-3V4.8zM2.5 4.8l5.5 3 5.5-3M8 7.8v6.4",
            Self::Copy => "M5.5 5.5h8v8h-8zM2.5 10.5v-8h8",
            Self::Cross => "M4 4l8 8M12 4l-8 8",
            Self::Download => "M8 2.5v8M4.8 7.5 8 10.6l3.2-3.1M3 13.5h10",
            Self::Exit => "M6.5 2.5H3v11h3.5M10.5 5l3 3-3 3M13.5 8h-7",
            Self::File => "M3.5 2h6l3 3v9h-9zM9.3 2v3.2h3.2",
            Self::Globe => "M8 2a6 6 0 1 0 .01 0M2 8h12M8 2c-3.2 3.4-3.2 8.6 0 12 3.2-3.4 3.2-8.6 0-12",
            Self::Hub => "M8 6a2 2 0 1 0 .01 0M8 6V2M6.3 9 2.8 11.5M9.7 9l3.5 2.5",
            Self::Info => "M8 2a6 6 0 1 0 .01 0M8 7.5V11M8 5.1v.1",
            Self::Key => "M5.2 7.8a3 3 0 1 0 .01 0M7.4 8.6 13.5 2.5M11.3 4.7l2 2",
            Self::List => "M6 4h8M6 8h8M6 12h8M2.5 4h.1M2.5 8h.1M2.5 12h.1",
            Self::Logo => "M3.5 12V4.5L8 9.5l4.5-5V12",
            Self::Minus => "M4 8h8",
            Self::Node => "M2 2.8h12v4.4H2zM2 8.8h12v4.4H2zM4.6 5h.1M4.6 11h.1",
            Self::Overview => "M2.5 2.5h4.4v6H2.5zM9.1 2.5h4.4v3H9.1zM9.1 7.5h4.4v6H9.1zM2.5 10.5h4.4v3H2.5z",
            Self::Pause => "M5.8 4v8M10.2 4v8",
            Self::People => {
                "M6 2.8a2.4 2.4 0 1 0 .01 0M1.8 13.3c.3-4.6 8.1-4.6 8.4 0M10.5 3a2.3 2.3 0 0 1 0 4.4M12 9.9c1.3.5 2.1 1.6 2.3 3.4"
            }
            Self::Plus => "M8 3v10M3 8h10",
            Self::Repository => "M3 12.3V3.5A1.5 1.5 0 0 1 4.5 2H13v12H4.6a1.6 1.6 0 0 1 0-3.2H13",
            Self::Retry => "M13 8a5 5 0 1 1-1.6-3.7M12 1.8v3H9",
            Self::Running => "M8 3a5 5 0 1 0 5 5",
            Self::Scroll => "M3.5 2h9v12h-9zM6 5.3h4M6 8h4M6 10.7h2",
            Self::Search => "M7 2.5a4.5 4.5 0 1 0 .01 0M10.4 10.4 14 14",
            Self::Send => "M14 2 2 6.8l4.8 2.4L9.2 14zM14 2 6.8 9.2",
            Self::Shield => {
                "M8 1.8l5.2 1.9v4c0 3.2-2.1 5.3-5.2 6.5-3.1-1.2-5.2-3.3-5.2-6.5v-4zM5.8 8l1.6 1.6 2.9-3.2"
            }
            Self::Spark => "M8 2c.5 3.6 2.4 5.5 6 6-3.6.5-5.5 2.4-6 6-.5-3.6-2.4-5.5-6-6 3.6-.5 5.5-2.4 6-6z",
            Self::Terminal => "M3 4.5 6.5 8 3 11.5M8.5 12H13",
            Self::Theme => "M13.5 9.5a5.7 5.7 0 1 1-7-7 4.8 4.8 0 0 0 7 7z",
            Self::Unlocked => "M3 7.5h10v6.3H3zM5.3 7.5V4.8a2.7 2.7 0 0 1 5.2-1",
        }
    }
}

impl Render for Icon {
    fn render(&self) -> Markup {
        html! { svg.icon viewBox="0 0 16 16" aria-hidden="true" { path d=(self.path()) {} } }
    }
}

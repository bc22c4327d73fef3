//! Declares the public enums that stand for a byte on the wire.

use crate::error::{Error, ErrorKind};

/// An enum with a variant for each `Variant = code "APACHE_NAME"`, and `Unknown` for other codes.
/// It prints as Apache's name, and parses from that in any case, with or without `_` and `-`.
macro_rules! wire_enum {
    ($($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $code:literal $text:literal,)* })*) => {$(
        $(#[$meta])*
        ///
        /// It prints as Apache's name for it, and parses from that name in any letter case.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum $name {
            /// A broker has named one that this release does not know.
            Unknown = 0,
            $($(#[$doc])* $variant = $code,)*
        }

        impl $name {
            fn from_code(code: i8) -> Self {
                match code {
                    $($code => Self::$variant,)*
                    _ => Self::Unknown,
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(match self {
                    Self::Unknown => "UNKNOWN",
                    $(Self::$variant => $text,)*
                })
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::error::Error;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                $crate::admin::wire_enum::parse(text, &[$(($text, Self::$variant),)*])
            }
        }
    )*};
}

pub(super) use wire_enum;

pub(super) fn parse<T: Copy>(text: &str, variants: &[(&str, T)]) -> Result<T, Error> {
    let letters = |name: &str| name.trim().replace(['_', '-'], "").to_ascii_uppercase();
    let wanted = letters(text);
    match variants.iter().find(|(name, _)| letters(name) == wanted) {
        Some(&(_, variant)) => Ok(variant),
        None => {
            let names = Vec::from_iter(variants.iter().map(|&(name, _)| name));
            let message = format!("expected one of {}", names.join(", "));
            Err(Error::new(ErrorKind::InvalidUse, message))
        }
    }
}

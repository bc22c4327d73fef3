//! Expands the field lists in `messages` into structs and their codecs.

/// Each field is `name: Type [versions] = default,` and each tagged field
/// `; tag name: Type [versions] = default,` (KIP-482). The versions and the default are optional.
///
/// A version that lacks a field leaves it out. With `[versions, required]` it does so only for the
/// default value, and any other value fails the encoding.
macro_rules! structs {
    ($($name:ident {
        $($field:ident: $type:ty $([$versions:expr $(, $rule:ident)?])? $(= $default:expr)?,)*
        $(; $tag:literal $tagged:ident: $tagged_type:ty
            $([$tagged_versions:expr $(, $tagged_rule:ident)?])? $(= $tagged_default:expr)?,)*
    })*) => {$(
        #[derive(Clone, Debug, PartialEq)]
        pub(crate) struct $name {
            $(pub(crate) $field: $type,)*
            $(pub(crate) $tagged: $tagged_type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self {
                    $($field: $crate::protocol::structs!(@or_default $($default)?),)*
                    $($tagged: $crate::protocol::structs!(@or_default $($tagged_default)?),)*
                }
            }
        }

        impl $crate::protocol::Wire for $name {
            fn write(&self, writer: &mut $crate::protocol::Writer) {
                $($($($crate::protocol::structs!(@$rule $name, self.$field, $versions, writer);)?)?)*
                $($($($crate::protocol::structs!(@$tagged_rule $name, self.$tagged, $tagged_versions, writer);)?)?)*
                $(if true $(&& ($versions).contains(&writer.version))? {
                    $crate::protocol::Wire::write(&self.$field, writer);
                })*
                writer.put_tagged(&[$({
                    let default: $tagged_type = $crate::protocol::structs!(@or_default $($tagged_default)?);
                    let present = self.$tagged != default $(&& ($tagged_versions).contains(&writer.version))?;
                    present.then_some(($tag, &self.$tagged))
                },)*]);
            }

            fn read(reader: &mut $crate::protocol::Reader) -> Result<Self, $crate::protocol::Malformed> {
                let mut value = Self::default();
                $(if true $(&& ($versions).contains(&reader.version))? {
                    value.$field = $crate::protocol::Wire::read(reader)?;
                })*
                reader.get_tagged(&mut |_tag, _content| {
                    $(if _tag == $tag {
                        value.$tagged = $crate::protocol::Wire::read(_content)?;
                    })*
                    Ok(())
                })?;
                Ok(value)
            }
        }
    )*};
    (@required $name:ident, $value:ident.$field:ident, $versions:expr, $writer:ident) => {
        if !($versions).contains(&$writer.version) && $value.$field != Self::default().$field {
            $writer.refuse_field(stringify!($name), stringify!($field));
        }
    };
    (@or_default) => { Default::default() };
    (@or_default $default:expr) => { $default };
}

/// `Name, versions, flexible from N`, then `throttle FIELD` for a reply or `key N => Response` for
/// a request.
macro_rules! message {
    ($name:ident, $versions:expr, flexible from $flexible:expr $(, throttle $throttle:ident)?) => {
        impl $crate::protocol::Message for $name {
            const NAME: &'static str = stringify!($name);
            const VERSIONS: std::ops::RangeInclusive<i16> = $versions;
            const FLEXIBLE_FROM: i16 = $flexible;
            $(fn throttle_ms(&self) -> i32 {
                self.$throttle
            })?
        }
    };
    ($name:ident, $versions:expr, flexible from $flexible:expr, key $key:literal => $response:ident) => {
        message!($name, $versions, flexible from $flexible);

        impl $crate::protocol::Request for $name {
            const API_KEY: i16 = $key;
            type Response = $crate::protocol::messages::$response;
        }
    };
}

pub(super) use message;
pub(crate) use structs;

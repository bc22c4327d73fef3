//! Declares the read-only structs that admin calls return.

/// A struct with private fields, and for each `field: Stored => Shown` a getter with the field's
/// documentation.
macro_rules! report {
    ($($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $field:ident: $stored:ty => $shown:ty,)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug)]
        pub struct $name {
            $($field: $stored,)*
        }

        impl $name {
            $($(#[$doc])*
            pub fn $field(&self) -> $shown {
                $crate::admin::report::GetterValue::show(&self.$field)
            })*
        }
    )*};
}

pub(super) use report;

pub(super) trait GetterValue<'a, Shown> {
    fn show(&'a self) -> Shown;
}

macro_rules! show {
    ($([$($generics:tt)*] $stored:ty => $shown:ty: $convert:expr;)*) => {$(
        impl<'a, $($generics)*> GetterValue<'a, $shown> for $stored {
            fn show(&'a self) -> $shown {
                $convert(self)
            }
        }
    )*};
}

show! {
    [T: Copy] T => T: T::clone;
    [T] T => &'a T: std::convert::identity;
    [T] Vec<T> => &'a [T]: Vec::as_slice;
    [T] Option<T> => Option<&'a T>: Option::as_ref;
    [] String => &'a str: String::as_str;
    [] Option<String> => Option<&'a str>: Option::as_deref;
}

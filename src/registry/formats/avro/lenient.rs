//! Lets the library's reader fill three ordinary kinds of Rust type that it refuses or misreads: a
//! newtype, a `Vec<u8>`, and an enum whose field the writer has made nullable.
//!
//! Serde has no hook below the top, so [`Lenient`] wraps everything that is handed down.

use std::fmt;

use serde::de::{
    DeserializeSeed, Deserializer, EnumAccess, Error, IntoDeserializer, MapAccess, SeqAccess,
    VariantAccess, Visitor, value::SeqDeserializer,
};

pub(super) struct Lenient<T>(pub(super) T);

/// A visitor, and what its type has asked for.
struct LenientVisitor<V> {
    inner: V,
    wants_sequence: bool,
    variants: &'static [&'static str],
}

#[inline]
fn visitor<V>(inner: V) -> LenientVisitor<V> {
    LenientVisitor {
        inner,
        wants_sequence: false,
        variants: &[],
    }
}

#[inline]
fn sequence<V>(inner: V) -> LenientVisitor<V> {
    LenientVisitor {
        wants_sequence: true,
        ..visitor(inner)
    }
}

macro_rules! pass_on {
    ($wrap:path: $($method:ident($($name:ident: $type:ty),*))*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $($name: $type,)* inner: V) -> Result<V::Value, D::Error> {
            self.0.$method($($name,)* $wrap(inner))
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Lenient<D> {
    type Error = D::Error;

    pass_on!(std::convert::identity:
        deserialize_bool() deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128() deserialize_f32()
        deserialize_f64() deserialize_char() deserialize_str() deserialize_string() deserialize_bytes() deserialize_byte_buf()
        deserialize_unit() deserialize_unit_struct(name: &'static str) deserialize_identifier() deserialize_ignored_any());
    pass_on!(visitor:
        deserialize_any() deserialize_option() deserialize_map()
        deserialize_struct(name: &'static str, fields: &'static [&'static str]));
    pass_on!(sequence:
        deserialize_seq() deserialize_tuple(length: usize) deserialize_tuple_struct(name: &'static str, length: usize));

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        inner: V,
    ) -> Result<V::Value, D::Error> {
        inner.visit_newtype_struct(self)
    }

    #[inline]
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        inner: V,
    ) -> Result<V::Value, D::Error> {
        self.0.deserialize_enum(
            name,
            variants,
            LenientVisitor {
                variants,
                ..visitor(inner)
            },
        )
    }
}

macro_rules! visit_alike {
    ($($method:ident($($value:ident: $type:ty)?))*) => {$(
        #[inline]
        fn $method<E: Error>(self, $($value: $type)?) -> Result<V::Value, E> {
            self.inner.$method($($value)?)
        }
    )*};
}

impl<'de, V: Visitor<'de>> Visitor<'de> for LenientVisitor<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    visit_alike!(
        visit_bool(value: bool) visit_i32(value: i32) visit_i64(value: i64) visit_i128(value: i128) visit_u32(value: u32)
        visit_u64(value: u64) visit_u128(value: u128) visit_f32(value: f32) visit_f64(value: f64) visit_str(value: &str)
        visit_borrowed_str(value: &'de str) visit_bytes(value: &[u8]) visit_none() visit_unit());

    fn visit_borrowed_bytes<E: Error>(self, bytes: &'de [u8]) -> Result<V::Value, E> {
        if !self.wants_sequence {
            return self.inner.visit_borrowed_bytes(bytes);
        }
        SeqDeserializer::new(bytes.iter().copied()).deserialize_any(self.inner)
    }

    #[inline]
    fn visit_some<D: Deserializer<'de>>(self, inner: D) -> Result<V::Value, D::Error> {
        self.inner.visit_some(Lenient(inner))
    }

    #[inline]
    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<V::Value, A::Error> {
        self.inner.visit_seq(Lenient(items))
    }

    #[inline]
    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<V::Value, A::Error> {
        self.inner.visit_map(Lenient(entries))
    }

    /// For a union the library offers the name of the branch's type, and otherwise an enum's symbol.
    fn visit_enum<A: EnumAccess<'de>>(self, data: A) -> Result<V::Value, A::Error> {
        let (offered, content): (String, _) = data.variant()?;
        let short_name = offered.rsplit('.').next().unwrap_or_default();
        let known = self
            .variants
            .iter()
            .find(|variant| [&*offered, short_name].contains(variant));
        let is_branch = offered.contains('.') || offered == "String";
        match known {
            None if is_branch && !self.variants.is_empty() => {
                content.newtype_variant_seed(EnumInBranch(self))
            }
            _ => {
                let name = known.map_or(&*offered, |variant| variant);
                self.inner.visit_enum(ChosenVariant(name, content))
            }
        }
    }
}

struct EnumInBranch<V>(LenientVisitor<V>);

impl<'de, V: Visitor<'de>> DeserializeSeed<'de> for EnumInBranch<V> {
    type Value = V::Value;

    fn deserialize<D: Deserializer<'de>>(self, branch: D) -> Result<V::Value, D::Error> {
        branch.deserialize_enum("", self.0.variants, self.0.inner)
    }
}

struct ChosenVariant<'a, A>(&'a str, A);

impl<'de, A: VariantAccess<'de>> EnumAccess<'de> for ChosenVariant<'_, A> {
    type Error = A::Error;
    type Variant = Lenient<A>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Lenient<A>), A::Error> {
        let name = IntoDeserializer::<A::Error>::into_deserializer(self.0);
        Ok((seed.deserialize(name)?, Lenient(self.1)))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for Lenient<A> {
    type Error = A::Error;

    fn unit_variant(self) -> Result<(), A::Error> {
        self.0.unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.0.newtype_variant_seed(Lenient(seed))
    }

    fn tuple_variant<V: Visitor<'de>>(self, length: usize, inner: V) -> Result<V::Value, A::Error> {
        self.0.tuple_variant(length, sequence(inner))
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        inner: V,
    ) -> Result<V::Value, A::Error> {
        self.0.struct_variant(fields, visitor(inner))
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Lenient<S> {
    type Value = S::Value;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, inner: D) -> Result<S::Value, D::Error> {
        self.0.deserialize(Lenient(inner))
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Lenient<A> {
    type Error = A::Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.0.next_element_seed(Lenient(seed))
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Lenient<A> {
    type Error = A::Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.0.next_key_seed(Lenient(seed))
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.0.next_value_seed(Lenient(seed))
    }
}

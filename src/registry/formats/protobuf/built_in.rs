//! The imports that Confluent's registry has built in, so that no schema lists them as references.
//! These have only the names, the types and the numbers of their fields.

const FILES: [(&str, &str); 11] = [
    (
        "confluent/meta.proto",
        "import 'google/protobuf/descriptor.proto';
        message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; }
        extend google.protobuf.FileOptions { Meta file_meta = 1088; }
        extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
        extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
        extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
        extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }",
    ),
    ("confluent/type/decimal.proto", "message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }"),
    ("google/type/date.proto", "message Date { int32 year = 1; int32 month = 2; int32 day = 3; }"),
    (
        "google/type/dayofweek.proto",
        "enum DayOfWeek { DAY_OF_WEEK_UNSPECIFIED = 0; MONDAY = 1; TUESDAY = 2; WEDNESDAY = 3; THURSDAY = 4; FRIDAY = 5;
        SATURDAY = 6; SUNDAY = 7; }",
    ),
    ("google/type/decimal.proto", "message Decimal { string value = 1; }"),
    ("google/type/fraction.proto", "message Fraction { int64 numerator = 1; int64 denominator = 2; }"),
    (
        "google/type/interval.proto",
        "import 'google/protobuf/timestamp.proto';
        message Interval { google.protobuf.Timestamp start_time = 1; google.protobuf.Timestamp end_time = 2; }",
    ),
    ("google/type/latlng.proto", "message LatLng { double latitude = 1; double longitude = 2; }"),
    ("google/type/money.proto", "message Money { string currency_code = 1; int64 units = 2; int32 nanos = 3; }"),
    ("google/type/quaternion.proto", "message Quaternion { double x = 1; double y = 2; double z = 3; double w = 4; }"),
    (
        "google/type/timeofday.proto",
        "message TimeOfDay { int32 hours = 1; int32 minutes = 2; int32 seconds = 3; int32 nanos = 4; }",
    ),
];

pub(super) fn source(name: &str) -> Option<String> {
    let (_, body) = FILES.iter().find(|(known, _)| *known == name)?;
    let package = name.rsplit_once('/')?.0.replace('/', ".");
    Some(format!("syntax = 'proto3'; package {package}; {body}"))
}

#[cfg(test)]
mod tests {
    use super::{super::ProtoFile, *};
    use crate::registry::formats::SchemaSources;

    #[test]
    fn a_schema_may_import_each_of_them() {
        let imports = String::from_iter(FILES.map(|(name, _)| format!("import '{name}';")));
        let text = format!(
            "syntax = 'proto3'; {imports} message A {{ google.type.Money m = 1 [(confluent.field_meta).doc = 'x']; }}"
        );
        let file = ProtoFile::new(SchemaSources {
            text: text.into(),
            references: Vec::new(),
        })
        .unwrap();
        let json = file
            .find_message(None)
            .unwrap()
            .0
            .to_json(&[0x0a, 2, 0x10, 7])
            .unwrap();
        assert_eq!(json, r#"{"m":{"currency_code":"","units":7,"nanos":0}}"#);
    }
}

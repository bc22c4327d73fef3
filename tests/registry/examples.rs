//! The example of each format.

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the examples to be built: cargo xtask test"]
async fn each_example_reads_what_it_wrote() {
    for name in ["avro", "protobuf", "json_schema"] {
        let printed = support::output(&mut support::example(name)).await;
        assert!(
            printed.contains("id: 7") && printed.contains("Oslo"),
            "{printed}"
        );
    }
}

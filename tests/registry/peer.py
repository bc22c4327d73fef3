"""Confluent's serializers, as a peer.

    peer.py URL FORMAT VERSION write TOPIC JSON   prints the framed value in hexadecimal
    peer.py URL FORMAT VERSION read TOPIC HEX     prints the value as JSON

VERSION is the stem of a file in schemas/. A reader has that schema, whatever the writer had.
"""

import importlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable

from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import json_format
from grpc_tools import protoc

SCHEMAS = Path(__file__).parent / "schemas"
# Newer releases ask for "associations" first, which Apicurio lacks.
BY_TOPIC = {"subject.name.strategy.type": "TOPIC"}

Codec = Callable[[Any, SerializationContext], Any]


def with_address(client: SchemaRegistryClient, file: str, name: str, kind: str) -> Schema:
    address = Schema((SCHEMAS / file).with_stem("address").read_text(), kind)
    client.register_schema(name, address)
    reference = SchemaReference(name, name, client.lookup_schema(name, address).version)
    return Schema((SCHEMAS / file).read_text(), kind, [reference])


def protobuf(client: SchemaRegistryClient, version: str) -> tuple[Codec, Codec]:
    with tempfile.TemporaryDirectory() as folder:
        protoc.main(["protoc", f"-I{SCHEMAS}", f"--python_out={folder}", "address.proto", f"{version}.proto"])
        sys.path.insert(0, folder)
        order = importlib.import_module(f"{version}_pb2").Events.Order
    write = ProtobufSerializer(order, client, BY_TOPIC)
    # With a client it would ask for the schema as a descriptor, which Apicurio does not give.
    read = ProtobufDeserializer(order, BY_TOPIC)

    def as_dict(data: bytes, context: SerializationContext) -> dict[str, Any]:
        message = read(data, context)
        return {**json_format.MessageToDict(message), "id": message.id}

    return lambda value, context: write(json_format.ParseDict(value, order()), context), as_dict


def codecs(client: SchemaRegistryClient, kind: str, version: str) -> tuple[Codec, Codec]:
    if kind == "avsc":
        schema = with_address(client, f"{version}.avsc", "geo.Address", "AVRO")
        return AvroSerializer(client, schema, conf=BY_TOPIC), AvroDeserializer(client, schema, conf=BY_TOPIC)
    if kind == "json":
        schema = with_address(client, f"{version}.json", "address.json", "JSON")
        return JSONSerializer(schema, client, conf=BY_TOPIC), JSONDeserializer(schema, None, client, BY_TOPIC)
    return protobuf(client, version)


def main(url: str, kind: str, version: str, action: str, topic: str, data: str) -> None:
    write, read = codecs(SchemaRegistryClient({"url": url}), kind, version)
    context = SerializationContext(topic, MessageField.VALUE)
    if action == "write":
        print(write(json.loads(data), context).hex())
    else:
        print(json.dumps(read(bytes.fromhex(data), context)))


main(*sys.argv[1:])

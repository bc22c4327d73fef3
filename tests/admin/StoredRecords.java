import java.nio.ByteBuffer;
import java.util.HexFormat;
import java.util.List;
import org.apache.kafka.clients.consumer.ConsumerPartitionAssignor.Assignment;
import org.apache.kafka.clients.consumer.internals.ConsumerProtocol;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.Uuid;
import org.apache.kafka.common.protocol.Message;
import org.apache.kafka.common.protocol.MessageUtil;
import org.apache.kafka.common.utils.Utils;
import org.apache.kafka.coordinator.group.generated.*;

/** Prints what the broker's own classes write to the offsets topic, in every version, as "NAME VERSION KEY VALUE". */
public class StoredRecords {
    public static void main(String[] args) {
        var commitKey = new OffsetCommitKey().setGroup("g").setTopic("t").setPartition(7);
        var commit = new OffsetCommitValue().setOffset(42).setLeaderEpoch(5).setMetadata("m").setCommitTimestamp(1000)
            .setExpireTimestamp(2000).setTopicId(new Uuid(1, 2));
        for (short version = 0; version <= commit.highestSupportedVersion(); version++) {
            print("commit", version, hex(version == 0 ? 0 : 1, 0, commitKey), hex(version, version, commit));
        }

        ByteBuffer assignment = ConsumerProtocol.serializeAssignment(new Assignment(List.of(new TopicPartition("t", 7))));
        var member = new GroupMetadataValue.MemberMetadata().setMemberId("m-1").setGroupInstanceId("i").setClientId("c")
            .setClientHost("/h").setAssignment(Utils.toArray(assignment));
        var group = new GroupMetadataValue().setProtocolType("consumer").setGeneration(3).setProtocol("range")
            .setLeader("m-1").setCurrentStateTimestamp(1000).setMembers(List.of(member));
        for (short version = 0; version <= group.highestSupportedVersion(); version++) {
            print("group", version, hex(2, 0, new GroupMetadataKey().setGroup("g")), hex(version, version, group));
        }

        for (var type : CoordinatorRecordType.values()) {
            if (type.id() > 2) {
                String name = type.newRecordKey().getClass().getSimpleName().replaceAll("Key$", "");
                print(name, type.id(), hex(type.id(), 0, type.newRecordKey()), hex(0, 0, type.newRecordValue()));
            }
        }
    }

    static String hex(int prefix, int version, Message message) {
        byte[] body = Utils.toArray(MessageUtil.toByteBufferAccessor(message, (short) version).buffer());
        return String.format("%04x", prefix) + HexFormat.of().formatHex(body);
    }

    static void print(String name, short version, String key, String value) {
        System.out.println(name + " " + version + " " + key + " " + value);
    }
}

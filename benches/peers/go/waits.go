// The modes that measure waiting. examples/yardstick_waits.rs does the same with ottla.
package main

import (
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

func newWriter() *kgo.Client {
	return newClient(nil, kgo.ProducerLinger(0), kgo.ProducerBatchCompression(kgo.NoCompression()),
		kgo.RecordPartitioner(kgo.ManualPartitioner()))
}

func write(client *kgo.Client, start time.Time) {
	ticks := time.NewTicker(time.Millisecond)
	for i := 0; ; i++ {
		<-ticks.C
		value := binary.BigEndian.AppendUint64(nil, uint64(time.Since(start)))
		client.Produce(ctx, &kgo.Record{Partition: int32(i % number("partitions")), Value: value}, nil)
	}
}

func latency() {
	start, reader := time.Now(), newClient(nil, allPartitions())
	go write(newWriter(), start)
	var waits []time.Duration
	for len(waits) < number("warmup")+number("records") {
		reader.PollFetches(ctx).EachRecord(func(r *kgo.Record) {
			waits = append(waits, time.Since(start)-time.Duration(binary.BigEndian.Uint64(r.Value)))
		})
	}
	waits = waits[number("warmup"):]
	slices.Sort(waits)
	fmt.Printf(`{"p50_ms":%f,"p99_ms":%f}`+"\n", waits[len(waits)/2].Seconds()*1e3, waits[len(waits)*99/100].Seconds()*1e3)
}

type sighting struct {
	member    int
	partition int32
}

func member(id int, seen chan<- sighting) {
	client := newClient(nil, kgo.ConsumerGroup(args["topic"]), kgo.ConsumeTopics(args["topic"]))
	for {
		client.PollFetches(ctx).EachRecord(func(r *kgo.Record) { seen <- sighting{id, r.Partition} })
	}
}

func group() {
	go write(newWriter(), time.Now())
	time.Sleep(time.Second)
	start, seen := time.Now(), make(chan sighting, 1<<16)
	go member(0, seen)
	<-seen
	first := time.Since(start)
	time.AfterFunc(4*time.Second, func() { member(1, seen) })

	last, pause := map[int32]time.Time{}, time.Duration(0)
	for newcomers := 0; newcomers < 3000; {
		it := <-seen
		if before, known := last[it.partition]; known && time.Since(start) > 4*time.Second {
			pause = max(pause, time.Since(before))
		}
		last[it.partition] = time.Now()
		newcomers += it.member
	}
	fmt.Printf(`{"first_record_ms":%f,"pause_ms":%f}`+"\n", first.Seconds()*1e3, pause.Seconds()*1e3)
}

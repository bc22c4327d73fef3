// franz-go under the driver contract of docs/performance.md.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/plain"
)

var (
	args         = map[string]string{}
	values, keys [][]byte
	shareGroup   string
	ctx          = context.Background()
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

func number(name string) int { return must(strconv.Atoi(args[name])) }

func optional(name string, otherwise int) int {
	if args[name] == "" {
		return otherwise
	}
	return number(name)
}

// newClient leaves the tuning out under settings=default.
func newClient(tuning []kgo.Opt, options ...kgo.Opt) *kgo.Client {
	options = append(options, kgo.SeedBrokers(strings.Split(args["bootstrap"], ",")...), kgo.DefaultProduceTopic(args["topic"]))
	if args["settings"] != "default" {
		options = append(options, tuning...)
	}
	if args["tls"] != "" {
		roots := x509.NewCertPool()
		roots.AppendCertsFromPEM(must(os.ReadFile(args["tls"])))
		options = append(options, kgo.DialTLSConfig(&tls.Config{RootCAs: roots}))
	}
	if user, password, found := strings.Cut(args["login"], ":"); found {
		options = append(options, kgo.SASL(plain.Auth{User: user, Pass: password}.AsMechanism()))
	}
	if args["transaction"] != "" {
		options = append(options, kgo.TransactionalID(newName()))
	}
	return must(kgo.NewClient(options...))
}

func newName() string { return fmt.Sprint("pass-", time.Now().UnixNano()) }

func allPartitions() kgo.Opt {
	offsets := map[int32]kgo.Offset{}
	for p := range number("partitions") {
		offsets[int32(p)] = kgo.NewOffset().AtStart()
	}
	return kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{args["topic"]: offsets})
}

func produce(n int) (int, uint64) {
	codec := map[string]kgo.CompressionCodec{
		"none": kgo.NoCompression(), "lz4": kgo.Lz4Compression(), "zstd": kgo.ZstdCompression(),
	}[args["codec"]]
	client := newClient([]kgo.Opt{
		kgo.ProducerLinger(5 * time.Millisecond), kgo.ProducerBatchMaxBytes(256 << 10),
		kgo.MaxBufferedRecords(min(100_000, (32<<20)/len(values[0]))),
	}, kgo.ProducerBatchCompression(codec))
	defer client.Close()
	var acked atomic.Int64
	pool := sync.Pool{New: func() any { return new(kgo.Record) }}
	done := func(r *kgo.Record, err error) {
		if err == nil {
			acked.Add(1)
		}
		pool.Put(r)
	}
	var headers []kgo.RecordHeader
	for h := range optional("headers", 0) {
		headers = append(headers, kgo.RecordHeader{Key: fmt.Sprint("header-", h), Value: values[h][:32]})
	}
	awaits, perTransaction := args["awaiting"] != "", optional("transaction", 0)
	tasks := optional("awaiting", optional("tasks", 1))
	var senders sync.WaitGroup
	for task := range tasks {
		senders.Go(func() {
			for i := n * task / tasks; i < n*(task+1)/tasks; i++ {
				r := pool.Get().(*kgo.Record)
				*r = kgo.Record{Value: values[i%len(values)], Headers: headers}
				if len(keys) > 0 {
					r.Key = keys[i%len(keys)]
				}
				if perTransaction > 0 && i%perTransaction == 0 {
					must(0, client.BeginTransaction())
				}
				if awaits {
					done(r, client.ProduceSync(ctx, r).FirstErr())
				} else {
					client.Produce(ctx, r, done)
				}
				if perTransaction > 0 && ((i+1)%perTransaction == 0 || i+1 == n) {
					must(0, client.Flush(ctx))
					must(0, client.EndTransaction(ctx, kgo.TryCommit))
				}
			}
		})
	}
	senders.Wait()
	must(0, client.Flush(ctx))
	return int(acked.Load()), 0
}

func consume(n int) (records int, sum uint64) {
	source := []kgo.Opt{allPartitions()}
	if args["group"] != "" {
		source = []kgo.Opt{kgo.ConsumerGroup(newName()), kgo.ConsumeTopics(args["topic"])}
	}
	client := newClient(nil, source...)
	defer client.Close()
	return poll(client, n)
}

// share relies on each poll to accept the records of the one before it.
func share(n int) (records int, sum uint64) {
	client := newClient([]kgo.Opt{kgo.ShareMaxRecords(10_000)}, kgo.ShareGroup(shareGroup), kgo.ConsumeTopics(args["topic"]))
	defer client.Close()
	records, sum = poll(client, n)
	client.MarkAcks(kgo.AckAccept)
	must(0, client.FlushAcks(ctx))
	return records, sum
}

func poll(client *kgo.Client, n int) (records int, sum uint64) {
	for records < n {
		fetches := client.PollFetches(ctx)
		must(0, fetches.Err())
		fetches.EachRecord(func(r *kgo.Record) {
			records++
			sum += uint64(len(r.Value)) + uint64(r.Value[len(r.Value)-1])
		})
	}
	return records, sum
}

func cpuSeconds() float64 {
	var usage syscall.Rusage
	must(0, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return float64(usage.Utime.Nano()+usage.Stime.Nano()) / 1e9
}

func main() {
	for _, arg := range os.Args[1:] {
		name, value, _ := strings.Cut(arg, "=")
		args[name] = value
	}
	if wait := map[string]func(){"latency": latency, "group": group}[args["mode"]]; wait != nil {
		wait()
		return
	}
	corpus, size := must(os.ReadFile(args["corpus"])), number("size")
	for ; len(corpus) >= size; corpus = corpus[size:] {
		values = append(values, corpus[:size])
	}
	for k := range number("keys") {
		keys = append(keys, fmt.Appendf(nil, "key-%08d", k))
	}
	pass := map[string]func(int) (int, uint64){"produce": produce, "consume": consume, "share": share}[args["mode"]]

	shareGroup = args["warmup_share_group"]
	pass(number("warmup"))
	shareGroup = args["share_group"]
	n, start, cpu := number("records"), time.Now(), cpuSeconds()
	records, sum := pass(n)
	if records != n {
		log.Fatalf("%d of %d records", records, n)
	}
	fmt.Printf(`{"records":%d,"sum":%d,"wall_s":%f,"cpu_s":%f}`+"\n", n, sum, time.Since(start).Seconds(), cpuSeconds()-cpu)
}

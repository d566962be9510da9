//! Writes to a stack's topics, and takes from them as retention would.

use std::time::Duration;

use rdkafka::{
    ClientConfig, Message, Offset, TopicPartitionList,
    admin::{AdminClient, AdminOptions, NewTopic, TopicReplication},
    client::DefaultClientContext,
    consumer::{BaseConsumer, Consumer},
    producer::{BaseProducer, BaseRecord, Producer},
};

use crate::{DEADLINE, stack::Stack};

impl Stack {
    pub fn client_config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.brokers).set("partitioner", "murmur2").set("max.in.flight", "1");
        // A request for each record, as from so many probes.
        config.set("batch.num.messages", "1").set("linger.ms", "0");
        // The listener of the stack's own parts has no TLS, which is slow in the tests' JVMs.
        if let Ok(login) = std::fs::File::open(self.folder.join("private/internal.properties")) {
            let port: u16 = self.brokers.rsplit(':').next().unwrap().parse().unwrap();
            config.set("bootstrap.servers", format!("127.0.0.1:{}", port + 2));
            config.extend(java_properties::read(login).unwrap());
        }
        self.client.iter().for_each(|(key, value)| _ = config.set(*key, value));
        config
    }

    /// Where that host's probe would.
    pub fn publish<'a>(&self, host: &str, records: impl IntoIterator<Item = (&'a str, &'a [u8])>) {
        self.publish_for_hosts(records.into_iter().map(|(topic, value)| (host, topic, value.to_vec())));
    }

    /// Each record is a host, a topic and a value.
    pub fn publish_for_hosts<'a>(&self, records: impl IntoIterator<Item = (&'a str, &'a str, Vec<u8>)>) {
        let producer: BaseProducer = self.client_config().create().unwrap();
        for (host, topic, value) in records {
            while producer.in_flight_count() > 200 {
                producer.poll(Duration::from_millis(1));
            }
            producer.send(BaseRecord::to(topic).key(host).payload(&value)).unwrap();
        }
        producer.flush(DEADLINE).unwrap();
    }

    /// By partition.
    pub fn end_offsets(&self, topic: &str) -> Vec<i64> {
        let producer: BaseProducer = self.client_config().create().unwrap();
        let metadata = producer.client().fetch_metadata(Some(topic), DEADLINE).unwrap();
        (0..metadata.topics()[0].partitions().len() as i32)
            .map(|partition| producer.client().fetch_watermarks(topic, partition, DEADLINE).unwrap().1)
            .collect()
    }

    /// All of that host's that the topic has now.
    pub fn json_records(&self, topic: &str, host: &str) -> Vec<serde_json::Value> {
        let mut config = self.client_config();
        config.remove("partitioner").remove("batch.num.messages").remove("linger.ms");
        let consumer: BaseConsumer =
            config.set("group.id", "pidcap-siem").set("enable.auto.commit", "false").create().unwrap();
        let (ends, mut all, mut records) = (self.end_offsets(topic), TopicPartitionList::new(), Vec::new());
        (0..ends.len())
            .for_each(|partition| all.add_partition_offset(topic, partition as i32, Offset::Beginning).unwrap());
        consumer.assign(&all).unwrap();
        let mut left: i64 = ends.iter().sum();
        while left > 0 {
            let record = consumer.poll(DEADLINE).unwrap().unwrap();
            left -= i64::from(record.offset() < ends[record.partition() as usize]);
            records.extend(
                (record.key() == Some(host.as_bytes()))
                    .then(|| serde_json::from_slice(record.payload().unwrap()).unwrap()),
            );
        }
        records
    }

    /// With one partition and the broker's default settings.
    pub fn create_topic(&self, topic: &str) {
        let admin: AdminClient<DefaultClientContext> = self.client_config().create().unwrap();
        let topic = NewTopic::new(topic, 1, TopicReplication::Fixed(1));
        futures_executor::block_on(admin.create_topics([&topic], &AdminOptions::new())).unwrap().remove(0).unwrap();
    }

    pub fn delete_topic(&self, topic: &str) {
        let admin: AdminClient<DefaultClientContext> = self.client_config().create().unwrap();
        futures_executor::block_on(admin.delete_topics(&[topic], &AdminOptions::new())).unwrap().remove(0).unwrap();
    }

    pub fn expire_before(&self, topic: &str, offsets: &[i64]) {
        let admin: AdminClient<DefaultClientContext> = self.client_config().create().unwrap();
        let mut before = TopicPartitionList::new();
        for (partition, &offset) in (0..).zip(offsets) {
            before.add_partition_offset(topic, partition, Offset::Offset(offset)).unwrap();
        }
        let deleted = futures_executor::block_on(admin.delete_records(&before, &AdminOptions::new())).unwrap();
        deleted.elements().iter().for_each(|partition| partition.error().unwrap());
    }
}

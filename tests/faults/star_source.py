"""Random changes to the shop of examples/shop, and a relay that makes its topics lag."""

import random
import threading
from contextlib import closing, contextmanager

from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

CURRENT_CUSTOMERS = """
    SELECT c.id, c.name, city FROM customers AS c LEFT JOIN addresses ON customer_id = c.id AND kind = 'home'"""
CURRENT_PRODUCTS = """
    SELECT p.id, p.name, s.name AS subcategory, c.name AS category FROM products AS p
    LEFT JOIN subcategories AS s ON s.id = subcategory_id LEFT JOIN categories AS c ON c.id = category_id"""
# Each order records the city and the category of its time, which is what its keys must lead to.
_UPSERT_ORDER = f"""
    INSERT INTO orders (id, customer_id, product_id, amount, ordered_at, city, category)
    SELECT %(order)s, c.id, p.id, %(amount)s / 100.0, clock_timestamp(), city, category
    FROM ({CURRENT_CUSTOMERS}) AS c, ({CURRENT_PRODUCTS}) AS p WHERE c.id = %(customer)s AND p.id = %(product)s
    ON CONFLICT (id) DO UPDATE SET (customer_id, product_id, ordered_at, city, category) =
        (excluded.customer_id, excluded.product_id, excluded.ordered_at, excluded.city, excluded.category)"""
_WEIGHTS = {
    _UPSERT_ORDER: 12,
    "UPDATE orders SET amount = %(amount)s / 100.0 WHERE id = %(order)s": 2,
    "INSERT INTO customers VALUES (%(customer)s, %(text)s) ON CONFLICT (id) DO UPDATE SET name = excluded.name": 4,
    "INSERT INTO products VALUES (%(product)s, %(subcategory)s, %(text)s) ON CONFLICT (id) "
    "DO UPDATE SET subcategory_id = excluded.subcategory_id": 4,
    "INSERT INTO subcategories VALUES (%(subcategory)s, %(category)s, %(text)s) ON CONFLICT (id) "
    "DO UPDATE SET category_id = excluded.category_id": 2,
    "INSERT INTO categories VALUES (%(category)s, %(text)s) ON CONFLICT (id) DO UPDATE SET name = excluded.name": 2,
    # A customer has the addresses 2n and 2n + 1, of which at most one is the home.
    "INSERT INTO addresses SELECT %(address)s, %(customer)s, CASE WHEN EXISTS (SELECT FROM addresses WHERE "
    "customer_id = %(customer)s AND kind = 'home') THEN 'work' ELSE 'home' END, %(text)s "
    "ON CONFLICT (id) DO UPDATE SET city = excluded.city": 5,
    "UPDATE addresses SET kind = CASE kind WHEN 'home' THEN 'work' ELSE 'home' END WHERE customer_id = %(customer)s "
    "AND EXISTS (SELECT FROM addresses WHERE customer_id = %(customer)s AND kind = 'home')": 2,
    "DELETE FROM orders WHERE id = %(order)s": 2,
    "DELETE FROM customers WHERE id = %(customer)s": 0.5,
    "DELETE FROM addresses WHERE id = %(address)s": 0.5,
    "DELETE FROM products WHERE id = %(product)s": 0.5,
    "DELETE FROM subcategories WHERE id = %(subcategory)s": 0.2,
    "DELETE FROM categories WHERE id = %(category)s": 0.2,
}


class Shop:
    def __init__(self, connection, seed):
        self._connection, self._random = connection, random.Random(seed)
        self.change_count = 0

    def make_changes(self, count):
        """Each is a transaction. The range of ids grows, so that new members keep appearing."""
        rng = self._random
        for statement in rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=count):
            self.change_count += 1
            sizes = {"order": 400, "customer": 20, "product": 10 + self.change_count // 50, "subcategory": 6}
            values = {name: rng.randrange(size) for name, size in (sizes | {"category": 3, "amount": 9999}).items()}
            values |= {"address": 2 * values["customer"] + rng.randrange(2), "text": f"v{self.change_count}"}
            self._connection.execute(statement, values)


@contextmanager
def repeat_in_background(operation, interval_seconds):
    done, errors = threading.Event(), []

    def repeat():
        try:
            while not done.wait(interval_seconds):
                operation()
        except Exception as error:
            errors.append(error)

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert not errors, errors


@contextmanager
def relay_with_lag(kafka, topics, lag_seconds):
    """Copy each of `topics`, of one partition, to `<topic>.late` in bursts. Yield a lock that pauses the copy."""
    pause_lock = threading.Lock()
    producer = Producer(kafka.client_settings | {"enable.idempotence": True})
    with closing(Consumer(kafka.client_settings | {"group.id": "relay", "enable.auto.commit": False})) as consumer:
        consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING) for topic in topics])

        def copy_messages():
            with pause_lock:
                for message in consumer.consume(10_000, 0.1):
                    assert not message.error(), message.error()
                    producer.produce(f"{message.topic()}.late", message.value(), message.key())
            assert producer.flush(60) == 0

        with repeat_in_background(copy_messages, lag_seconds):
            yield pause_lock

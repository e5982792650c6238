CREATE TABLE bookings (ref text PRIMARY KEY, customer text NOT NULL, flight text, seat text, fare int NOT NULL);
CREATE TABLE refunds (ref text PRIMARY KEY REFERENCES bookings, euros int NOT NULL, key text NOT NULL UNIQUE);

INSERT INTO bookings VALUES ('ANN123', 'ann', 'LIS-OSL', '14C', 240), ('BOB456', 'bob', 'OSL-ROM', '3A', 180);

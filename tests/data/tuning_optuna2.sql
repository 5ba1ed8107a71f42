-- The tuning.db of a search by grouplearn 0.3.1, with Optuna 2.10.1.
BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('v2.6.0.a');
CREATE TABLE studies (
	study_id INTEGER NOT NULL, 
	study_name VARCHAR(512) NOT NULL, 
	PRIMARY KEY (study_id)
);
INSERT INTO "studies" VALUES(1,'search-ddfc3db2ac');
CREATE TABLE study_directions (
	study_direction_id INTEGER NOT NULL, 
	direction VARCHAR(8) NOT NULL, 
	study_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	PRIMARY KEY (study_direction_id), 
	UNIQUE (study_id, objective), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_directions" VALUES(1,'MAXIMIZE',1,0);
CREATE TABLE study_system_attributes (
	study_system_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_system_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
CREATE TABLE study_user_attributes (
	study_user_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_user_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
CREATE TABLE trial_heartbeats (
	trial_heartbeat_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	heartbeat DATETIME NOT NULL, 
	PRIMARY KEY (trial_heartbeat_id), 
	UNIQUE (trial_id), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_intermediate_values (
	trial_intermediate_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	step INTEGER NOT NULL, 
	intermediate_value FLOAT NOT NULL, 
	PRIMARY KEY (trial_intermediate_value_id), 
	UNIQUE (trial_id, step), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_params (
	param_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	param_name VARCHAR(512), 
	param_value FLOAT, 
	distribution_json TEXT, 
	PRIMARY KEY (param_id), 
	UNIQUE (trial_id, param_name), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_params" VALUES(1,1,'++learner.lr',0.0032614010169476492,'{"name": "LogUniformDistribution", "attributes": {"low": 1e-05, "high": 0.01}}');
INSERT INTO "trial_params" VALUES(2,1,'roster',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["a8", "a12"]}}');
INSERT INTO "trial_params" VALUES(3,2,'++learner.lr',0.0035741531551781568,'{"name": "LogUniformDistribution", "attributes": {"low": 1e-05, "high": 0.01}}');
INSERT INTO "trial_params" VALUES(4,2,'roster',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["a8", "a12"]}}');
INSERT INTO "trial_params" VALUES(5,3,'++learner.lr',2.1573863304211946e-05,'{"name": "LogUniformDistribution", "attributes": {"low": 1e-05, "high": 0.01}}');
INSERT INTO "trial_params" VALUES(6,3,'roster',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["a8", "a12"]}}');
CREATE TABLE trial_system_attributes (
	trial_system_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_system_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_user_attributes (
	trial_user_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_user_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_user_attributes" VALUES(1,1,'++trial.seeds','"2"');
INSERT INTO "trial_user_attributes" VALUES(2,1,'++train.episodes','"8"');
INSERT INTO "trial_user_attributes" VALUES(3,1,'++eval.episodes','"2"');
INSERT INTO "trial_user_attributes" VALUES(4,1,'++workers','"0"');
INSERT INTO "trial_user_attributes" VALUES(5,1,'++output_dir','"oldsearch"');
INSERT INTO "trial_user_attributes" VALUES(6,2,'++trial.seeds','"2"');
INSERT INTO "trial_user_attributes" VALUES(7,2,'++train.episodes','"8"');
INSERT INTO "trial_user_attributes" VALUES(8,2,'++eval.episodes','"2"');
INSERT INTO "trial_user_attributes" VALUES(9,2,'++workers','"0"');
INSERT INTO "trial_user_attributes" VALUES(10,2,'++output_dir','"oldsearch"');
INSERT INTO "trial_user_attributes" VALUES(11,3,'++trial.seeds','"2"');
INSERT INTO "trial_user_attributes" VALUES(12,3,'++train.episodes','"8"');
INSERT INTO "trial_user_attributes" VALUES(13,3,'++eval.episodes','"2"');
INSERT INTO "trial_user_attributes" VALUES(14,3,'++workers','"0"');
INSERT INTO "trial_user_attributes" VALUES(15,3,'++output_dir','"oldsearch"');
CREATE TABLE trial_values (
	trial_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	value FLOAT NOT NULL, 
	PRIMARY KEY (trial_value_id), 
	UNIQUE (trial_id, objective), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_values" VALUES(1,1,0,17.25);
INSERT INTO "trial_values" VALUES(2,2,0,54.5);
INSERT INTO "trial_values" VALUES(3,3,0,9.0);
CREATE TABLE trials (
	trial_id INTEGER NOT NULL, 
	number INTEGER, 
	study_id INTEGER, 
	state VARCHAR(8) NOT NULL, 
	datetime_start DATETIME, 
	datetime_complete DATETIME, 
	PRIMARY KEY (trial_id), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "trials" VALUES(1,0,1,'COMPLETE','2027-01-07 21:38:13.677839','2027-01-07 21:39:45.552999');
INSERT INTO "trials" VALUES(2,1,1,'COMPLETE','2027-01-07 21:39:45.684258','2027-01-07 21:39:50.306788');
INSERT INTO "trials" VALUES(3,2,1,'COMPLETE','2027-01-07 21:39:50.413704','2027-01-07 21:39:53.233257');
CREATE TABLE version_info (
	version_info_id INTEGER NOT NULL, 
	schema_version INTEGER, 
	library_version VARCHAR(256), 
	PRIMARY KEY (version_info_id), 
	CHECK (version_info_id=1)
);
INSERT INTO "version_info" VALUES(1,12,'2.10.1');
CREATE UNIQUE INDEX ix_studies_study_name ON studies (study_name);
COMMIT;

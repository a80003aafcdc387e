"""The processes of a job: joining them, agreeing among them, and noticing a lost one."""

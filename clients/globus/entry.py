"""The commands' entry points. Each imports its code only once Ctrl-C can be handled."""

from clients.terminal.command import entry_point

globusrun = entry_point("clients.globus.globusrun:main")
job_run = entry_point("clients.globus.job_run:run_main")
job_submit = entry_point("clients.globus.job_run:submit_main")
job_status = entry_point("clients.globus.job_control:status_main")
job_cancel = entry_point("clients.globus.job_control:cancel_main")
job_clean = entry_point("clients.globus.job_control:clean_main")
job_get_output = entry_point("clients.globus.job_control:get_output_main")
proxy_init = entry_point("clients.globus.proxy_init:main")
proxy_info = entry_point("clients.globus.proxy_info:main")
proxy_destroy = entry_point("clients.globus.proxy_destroy:main")
gass_server = entry_point("clients.globus.gass_server:main")
url_copy = entry_point("clients.globus.url_copy:main")

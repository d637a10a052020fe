"""lightkube's generic resources. It fails if one of the core group is made twice in a process."""

import functools

from lightkube import generic_resource

create_global_resource = functools.cache(generic_resource.create_global_resource)
create_namespaced_resource = functools.cache(generic_resource.create_namespaced_resource)
